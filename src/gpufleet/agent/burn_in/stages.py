"""The burn-in of one host's GPUs. What is timed runs by itself, and only the last stage loads all GPUs at once."""

from __future__ import annotations

import time
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any, Callable, Mapping

from ..core.common import HostError, Json, at_once
from ..probe import kernel, nvml
from ..probe.runtime import run_as_service
from ..probe.sensors import Recorder
from ..trials import collective
from ..trials.compute import devices, only
from .monitor import Monitor

if TYPE_CHECKING:
    from ..protocol.load import BurnIn, LoadedGpu, Reduction, Run
    from ..protocol.results import Interpreter

# The deadlines of the stages: for each GPU, for each pair, and beyond the minutes of the load.
ALONE_SECONDS, PAIR_SECONDS, START_SECONDS = 300, 15, 180
NVML_SECONDS = 90
FIRST_WITH = {"fp64": (0, 0), "fp32": (0, 0), "tf32": (8, 0), "fp16": (7, 0), "bf16": (8, 0), "fp8": (8, 9)}
REDUCED_BYTES = 1 << 30
# Without NVSwitch, CUDA lets a process join no more GPUs.
MOST_PEERS = 8


def window_for(seconds: float) -> float:
    """Return how long each timing lasts. Only a burn-in of under a minute has shorter ones."""
    return min(0.3, seconds / 200)


def longest(gpus: int, seconds: float) -> float:
    pairs = sum(START_SECONDS + len(places) ** 2 * PAIR_SECONDS for places in covering(gpus))
    return gpus * ALONE_SECONDS + pairs + (gpus + 2) * START_SECONDS + 2 * NVML_SECONDS + seconds


def covering(count: int) -> list[list[int]]:
    """Return sets of GPUs, none too large for one process, among which is every pair."""
    half = MOST_PEERS // 2
    blocks = [list(range(start, min(count, start + half))) for start in range(0, count, half)]
    return [one + other for one, other in combinations(blocks, 2)] or blocks


def _dtypes(gpu: LoadedGpu) -> list[str]:
    return [dtype for dtype, first in FIRST_WITH.items() if tuple(gpu["capability"]) >= first]


def _local_cpus(gpu: LoadedGpu) -> list[int]:
    spans = [span.split("-") for span in kernel.attribute(kernel.PCI / gpu["pci"] / "local_cpulist").split(",") if span]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


class Stages:
    def __init__(self, runtime: Interpreter, monitor: Monitor, seconds: float) -> None:
        self.runtime, self.monitor, self.seconds, self.window = runtime, monitor, seconds, window_for(seconds)

    def _script(self, script: str, uuids: list[str], timeout: float, /, **arguments: object) -> Json:
        self.monitor.go_on()
        arguments.update(devices=devices(uuids), window=self.window)
        return run_as_service(self.runtime, script, arguments, timeout, only(uuids), self.monitor.go_on)

    def _run(self, jobs: Mapping[str, Callable[[], Json]], timeout: float) -> dict[str, Any]:
        """What was cut short by a stop has no result."""
        results, errors = at_once(jobs, timeout + 10)
        return {**results, **{key: {"error": error} for key, error in errors.items() if error != self.monitor.stopped}}

    def alone(self, gpus: list[LoadedGpu], tests: list[str]) -> dict[str, Any]:
        found = {}
        for number, gpu in enumerate(gpus if tests else [], 1):
            uuid, own = gpu["uuid"], {"tests": tests, "dtypes": _dtypes(gpu), "cpus": _local_cpus(gpu)}
            self.monitor.begin(f"each GPU by itself, {number} of {len(gpus)}", "alone", [uuid])
            found.update(self._run({uuid: partial(self._script, "load", [uuid], ALONE_SECONDS, **own)}, ALONE_SECONDS))
        return found

    def pairs(self, uuids: list[str]) -> Run:
        self.monitor.begin("copies between each pair of GPUs", "", uuids)
        tried: dict[tuple[int, int], Any] = {}
        for places in covering(len(uuids)):
            timeout = START_SECONDS + len(places) ** 2 * PAIR_SECONDS
            job = partial(self._script, "load", [uuids[one] for one in places], timeout, tests=["pairs"], dtypes=[])
            run = self._run({"": job}, timeout).get("", {})
            for pair in run.get("pairs", []):
                source, target = places[pair["source"]], places[pair["target"]]
                if pair["fault"] or (source, target) not in tried:
                    tried[source, target] = {**pair, "source": source, "target": target}
            if error := run.get("error") or run.get("errors", {}).get("pairs"):
                return {"pairs": list(tried.values()), "error": error}
        return {"pairs": list(tried.values())}

    def reduction(self, uuids: list[str]) -> list[Any]:
        self.monitor.begin("an all-reduce within the host", "", uuids)
        own = {"seconds": START_SECONDS - 20, "most_bytes": REDUCED_BYTES}
        found = self._run({"": partial(self._script, "all_reduce", uuids, START_SECONDS, **own)}, START_SECONDS)
        return [{"ranks": [], **one, "uuids": uuids} for one in found.values()]

    def together(self, gpus: list[LoadedGpu]) -> dict[str, Any]:
        timeout, jobs = self.seconds + START_SECONDS, {}
        for gpu in gpus:
            dtype = next(one for one in ("bf16", "fp16", "fp32") if one in _dtypes(gpu))
            own = {"tests": ["burn"], "dtypes": [dtype], "seconds": self.seconds}
            jobs[gpu["uuid"]] = partial(self._script, "load", [gpu["uuid"]], timeout, **own)
        self.monitor.begin("all GPUs under load", "together", list(jobs), self.seconds)
        return self._run(jobs, timeout)


def _free_gpus(monitor: Monitor, gpus: list[LoadedGpu]) -> tuple[list[LoadedGpu], dict[str, str]]:
    """Look again, since a job may have started after the probe. Return who holds the others."""

    def recorders() -> dict[str, tuple[Recorder, str | None]]:
        nvml.call("nvmlInitWithFlags", 0)
        made = {gpu["uuid"]: Recorder(gpu["uuid"], gpu["used_mib"]) for gpu in gpus}
        return {uuid: (recorder, recorder.stranger(is_ours=False)) for uuid, recorder in made.items()}

    found, errors = at_once({"": recorders}, NVML_SECONDS)
    if errors:
        raise HostError(f"the GPUs could not be read: {errors['']}", "See whether nvidia-smi answers.")
    taken = {uuid: stranger for uuid, (_, stranger) in found[""].items() if stranger}
    for uuid in found[""].keys() - taken.keys():
        monitor.follow(uuid, found[""][uuid][0])
    return [gpu for gpu in gpus if gpu["uuid"] not in taken], taken


def burn_in(
    runtime: Interpreter,
    gpus: list[LoadedGpu],
    alike: list[list[str]],
    tests: list[str],
    seconds: float,
    patience: float,
) -> BurnIn:
    """`alike` are the sets of GPUs that may all-reduce. It ends unless `progress` is called within each `patience`."""
    monitor = Monitor(min(2, max(0.2, seconds / 600)), patience)
    try:
        gpus, taken = _free_gpus(monitor, gpus)
        stages, uuids = Stages(runtime, monitor, seconds), [gpu["uuid"] for gpu in gpus]
        alone = stages.alone(gpus, [test for test in tests if test != "burn"])
        # One that has hung or crashed would do the same to its partners.
        sound = [one for one in uuids if not (alone.get(one, {}).get("error") or alone.get(one, {}).get("errors"))]
        joined = sound if "bandwidth" in tests else []
        pairs: Run = stages.pairs(joined) if len(joined) > 1 else {}
        sets = ([uuid for uuid in some if uuid in joined] for some in alike)
        reductions = [one for some in sets if len(some) > 1 for one in stages.reduction(some)]
        together = stages.together([gpu for gpu in gpus if gpu["uuid"] in sound]) if "burn" in tests else {}
    except HostError:  # as from a signal. The stages' threads then end their processes, and delete their folders
        monitor.stop("it was interrupted")
        time.sleep(1)
        raise
    stopped = monitor.stopped
    monitor.stop("it has ended")
    return {
        "tests": tests,
        "taken": taken,
        "uuids": uuids,
        "paired": joined,
        "alone": alone,
        "pairs": pairs,
        "reductions": reductions,
        "together": together,
        "sensors": at_once({uuid: one.summary for uuid, one in monitor.recorders.items()}, NVML_SECONDS)[0],
        "stopped": stopped,
    }


def across(
    runtime: Interpreter,
    gpus: list[LoadedGpu],
    leader: tuple[str, int],
    is_leader: bool,
    env: dict[str, str],
    seconds: float,
    timeout: float,
) -> Reduction:
    """Take part in a timed all-reduce of two hosts, unless another has taken one of the GPUs, or does meanwhile."""
    monitor, uuids = Monitor(1, patience=timeout + NVML_SECONDS), [gpu["uuid"] for gpu in gpus]
    taken = _free_gpus(monitor, gpus)[1] if gpus else {}
    if taken:
        return {"ranks": [], "taken": f"a GPU is in use by {next(iter(taken.values()))}"}
    monitor.begin("an all-reduce between hosts", "", uuids)
    window = window_for(seconds)
    try:
        return collective.timed_pair(
            runtime, uuids, leader, is_leader, env, REDUCED_BYTES, window, timeout, monitor.go_on
        )
    except HostError:
        if monitor.stopped:
            return {"ranks": [], "taken": monitor.stopped}
        raise
