"""One probe a host, all at once."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping

from gpufleet.agent.core import processes
from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe.snapshot import snapshot as read_host
from gpufleet.agent.protocol import readings
from gpufleet.fleet.fleet import Fleet, InventoryError
from gpufleet.fleet.host import FleetHost
from gpufleet.services.base import archives_of
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport import ownership
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.reply import parse_snapshot

PROBE_SECONDS = 30
# Without persistence, each use starts the driver anew, which has taken over 25 s on eight A100s.
COLD_DRIVER_SECONDS = 90
DEEP_SECONDS = 1800
# The rest of the deadline is for SSH, so that a stuck part is reported as that and not as a dead host.
PARTS_SHARE = 0.7


def _known_secrets(fleet: Fleet, host: FleetHost) -> dict[str, dict[str, str]]:
    """To compare with the stored ones. Only a deploy needs them, so a machine that lacks them can still validate."""
    try:
        return fleet.service_secrets(host.name) if host.settings.managed else {}
    except InventoryError:
        return {}


def probe_arguments(fleet: Fleet, host: FleetHost) -> readings.Request:
    specs = list(host.services.values())
    managed = host.settings.managed
    addresses = [host.settings.address, *(spec.listen_address() for spec in specs)]
    settings = host.settings
    return {
        "settings": {
            "prefix": settings.prefix,
            "user": settings.user,
            "models_dir": settings.models_dir,
            "managed": settings.managed,
            "python": settings.python,
            "cuda_home": settings.cuda_home,
            "local": host.local,
        },
        "addresses": sorted(set(filter(None, addresses))),
        "models": {
            ref.label: {"model": ref.id, "revision": ref.revision, "gguf": bool(ref.choice)}
            for spec in specs
            for ref in spec.model_refs()
            if managed or not ref.from_hub
        },
        "secrets": _known_secrets(fleet, host),
        "archives": [archive.file for spec in specs if managed for archive in archives_of(spec, fleet.workspace)],
    }


def _driver_may_be_cold(snapshot: Snapshot) -> bool:
    """It did not answer in time, and nothing shows that it is kept started."""
    driver = snapshot.driver
    late = driver.fault == "silent" or any("no result within" in (gpu.error or "") for gpu in driver.gpus)
    return late and not snapshot.nvidia.persistence_daemon and not any(gpu.persistent for gpu in driver.gpus)


def patiently(host: FleetHost, ask: Callable[[str, float], Snapshot], deadline: float) -> Snapshot:
    """Ask once more, with more time, where the default deadline may have been too short for the driver."""
    snapshot = ask(host.name, deadline)
    may_be_slow = deadline == PROBE_SECONDS and host.settings.device != "cpu"
    return ask(host.name, COLD_DRIVER_SECONDS) if may_be_slow and _driver_may_be_cold(snapshot) else snapshot


def collect_snapshots(
    fleet: Fleet,
    remotes: Mapping[str, Remote],
    names: Iterable[str],
    timeout: float = PROBE_SECONDS,
    deep: Iterable[str] = (),
    validated: Collection[str] = (),
    in_maintenance: bool = False,
) -> tuple[dict[str, Snapshot], dict[str, HostError]]:
    """Hosts in maintenance are left alone, unless `in_maintenance` is set."""
    # Before any deadline runs: this reads the workspace's archives.
    hosts = [fleet.hosts[name] for name in names]
    requests = {
        host.name: probe_arguments(fleet, host) for host in hosts if in_maintenance or not host.settings.maintenance
    }
    thorough = set(deep)

    def ask(name: str, deadline: float) -> Snapshot:
        take = remotes[name].call(read_host, deadline)
        seconds = deadline * PARTS_SHARE
        asked = time.time()
        snapshot = parse_snapshot(
            take(**requests[name], deep=name in thorough, validating=name in validated, timeout=seconds)
        )
        if snapshot.clock:
            snapshot.clock.compare(asked, time.time())
        return snapshot

    def probe(name: str) -> Snapshot:
        deadline = timeout
        if name in thorough:
            remotes[name].call(processes.pids, timeout)()  # a frozen host must not get the long deadline
            deadline = max(timeout, DEEP_SECONDS)
        return patiently(fleet.hosts[name], ask, deadline)

    snapshots, failures = on_each(requests, probe)
    former = ownership.former_entries(fleet, snapshots) & (remotes.keys() - failures.keys())
    requests |= {name: probe_arguments(fleet, fleet.hosts[name]) for name in former}
    ownership.judge(fleet, snapshots | on_each(former, probe)[0])
    return snapshots, failures


def snapshot_of(fleet: Fleet, remote: Remote, timeout: float, others: Mapping[str, Remote] | None = None) -> Snapshot:
    """Probe one host. With `others`, also find out whether one of them is the same machine."""
    name = remote.name
    snapshots, failures = collect_snapshots(
        fleet, {**(others or {}), name: remote}, [name], timeout, in_maintenance=True
    )
    if failures:
        raise failures[name]
    return snapshots[name]
