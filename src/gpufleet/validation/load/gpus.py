"""Running the burn-in of hosts' GPUs, and showing how far it is."""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

import gevent

from gpufleet.agent.burn_in import monitor, stages
from gpufleet.agent.core.common import PROGRESS_SECONDS, HostError
from gpufleet.agent.protocol.load import BurnIn, LoadedGpu, Progress
from gpufleet.fleet.ranges import host_ranges
from gpufleet.plan.model import HostPlan
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.platform import bus_address
from gpufleet.text import printable
from gpufleet.transport.remote import Remote, on_each
from gpufleet.validation.deep import torch_interpreter
from gpufleet.validation.load.idle import FREE_IT
from gpufleet.validation.load.outcome import HostLoad, Omission

# A host that has not been asked for its progress for this long ends its load.
PATIENCE_SECONDS = 120


def say(text: str) -> None:
    print(printable(f"==> {text}"), file=sys.stderr, flush=True)


def _ask(remote: Remote, seconds: float, told: dict[str, Progress]) -> None:
    while True:
        gevent.sleep(seconds)
        with suppress(HostError):  # the burn-in's own command finds out, and says why
            if remote.is_up and (found := remote.call(monitor.progress, PROGRESS_SECONDS)()):
                told[remote.name] = found


def _show(told: Mapping[str, Progress], seconds: float) -> None:
    """One line for all hosts."""
    last = ""
    while True:
        gevent.sleep(seconds)
        if told:
            stage = Counter(one["stage"] for one in told.values()).most_common(1)[0][0]
            celsius = max(one["celsius"] or 0 for one in told.values())
            hosts = f"{len(told)} hosts" if len(told) > 1 else next(iter(told))
            line = f"{hosts}: {stage}" + f"; the hottest has {celsius} °C" * bool(celsius)
            if line != last:
                say(last := line)


def as_loaded(gpu: Gpu) -> LoadedGpu:
    return {"uuid": gpu.uuid, "capability": gpu.capability, "used_mib": gpu.used_mib, "pci": bus_address(gpu.pci)}


def load_gpus(
    hosts: Mapping[str, HostPlan],
    tests: Mapping[str, list[str]],
    remotes: Mapping[str, Remote],
    loads: dict[str, HostLoad],
) -> None:
    """Run those tests on all hosts at once, and add what they find to `loads`."""
    every = {
        name: [gpu for gpu in host.own_gpus if gpu.uuid not in loads[name].left_out] for name, host in hosts.items()
    }
    free = {name: gpus for name, gpus in every.items() if gpus}
    if not free:
        return
    minutes = loads[next(iter(free))].minutes
    seconds, told = 60 * minutes, dict[str, Progress]()
    interval = min(PROGRESS_SECONDS, max(2, seconds / 4))

    def run(name: str) -> BurnIn:
        runtime, alike = torch_interpreter(hosts[name]), defaultdict(list)
        assert runtime
        for gpu in free[name]:
            alike[gpu.name].append(gpu.uuid)
        gpus = list(map(as_loaded, free[name]))
        asking = gevent.spawn(_ask, remotes[name], interval / 2 if len(free) < 10 else interval, told)
        try:
            burn_in = remotes[name].call(stages.burn_in, stages.longest(len(gpus), seconds))
            return burn_in(runtime, gpus, list(alike.values()), tests[name], seconds, PATIENCE_SECONDS)
        finally:
            asking.kill()
            told.pop(name, None)

    count = sum(map(len, free.values()))
    then = f", then {minutes:g} min under load" * any("burn" in tests[name] for name in free)
    say(f"{host_ranges(list(free))}: timing {count} GPU{'s' * (count > 1)}{then}")
    showing = gevent.spawn(_show, told, interval)
    try:
        results, failures = on_each(free, run)
    finally:
        showing.kill()
    for name, result in results.items():
        loads[name].gpus = result
        for uuid, holder in result["taken"].items():
            loads[name].left_out[uuid] = Omission(reason=f"it is in use by {holder}", fix=FREE_IT)
    for name, failure in failures.items():
        loads[name].no_gpus = Omission(reason=f"the burn-in failed: {failure.message}", fix=failure.fix)
