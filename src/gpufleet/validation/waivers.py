"""What the inventory and the operator have let a host off, and what that leaves unmeasured."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.agent.probe.sensors import COUNTERS
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.thresholds import Thresholds
from gpufleet.plan.model import HostPlan
from gpufleet.snapshot.hardware import numbered
from gpufleet.validation.findings import Finding
from gpufleet.validation.load.outcome import TESTS, Load
from gpufleet.validation.registry import Check

# These say what was ordered, and the report shows them as that.
ORDERED = {"gpus", "gpu_name", "gpu_memory_gb", "rdma_ports", "rdma_gbps"}
NO_LOAD = "the burn-in was waived with --minutes 0"


class Waiver(NamedTuple):
    subject: str
    text: str


def waivers_of(host: FleetHost) -> Iterator[Waiver]:
    yield from (Waiver(check, "the inventory ignores it") for check in host.settings.ignore_checks)
    for key, value in host.settings.thresholds.model_dump(exclude_defaults=True, exclude=ORDERED).items():
        default = Thresholds.model_fields[key].default
        yield Waiver(
            f"threshold {key}", f"the inventory sets {value}" + f" in place of {default}" * (default is not None)
        )


def untested_gpus(host: HostPlan, load: Load | None) -> str | None:
    """Say which GPUs have not been through every test of the burn-in, if any."""
    found = load.hosts.get(host.host.name) if load else None
    burn = found.gpus if found and not found.is_simulated else None
    is_whole = burn and not burn["stopped"] and set(burn["tests"]) == set(TESTS.values())
    tested = burn["together"] if burn and is_whole else {}
    if not (gpus := [gpu for gpu in host.own_gpus if gpu.uuid not in tested]):
        return None
    if found and found.is_simulated:
        return "the GPUs were simulated: the tests ran on CPUs, and no figure here is one of hardware"
    return f"{numbered(gpus)} did not go through {'all of ' * bool(burn and not is_whole)}the burn-in"


def not_measured(
    host: HostPlan, findings: Sequence[Finding], checks: Mapping[str, Check], load: Load | None
) -> dict[str, list[str]]:
    """List the subjects of each reason. A check of a kind of service that the host lacks has nothing to measure."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    kinds = [service.spec for service in host.services]
    applying = [one.id for one in checks.values() if not one.kinds or any(isinstance(k, one.kinds) for k in kinds)]
    for finding in findings:
        if finding.status == "unknown" or (finding.status == "skip" and finding.check in applying):
            found[finding.message][finding.check] = None
    ran = {finding.check for finding in findings}
    found["the onboarding ended before it"] |= dict.fromkeys(check for check in applying if check not in ran)
    gpus = [gpu for gpu in host.own_gpus if not gpu.error]
    if lacking := [gpu for gpu in gpus if gpu.ecc_errors is None]:
        found[f"{numbered(lacking)}: ECC is off, or the driver does not report it"]["ECC errors"] = None
    if len(gpus) > 1 and (lacking := [gpu for gpu in gpus if not gpu.nvlinks]):
        found[f"{numbered(lacking)}: the driver reports none"]["NVLinks"] = None
    own = load.hosts.get(host.host.name) if load else None
    sensors = own.gpus["sensors"].values() if own and own.gpus else []
    for key, name in (("celsius", "temperature"), ("watts", "power"), ("mhz", "clocks"), ("slowdowns", "throttling")):
        if any(all(sample.get(key) is None for sample in one["samples"]) for one in sensors):
            found["not every GPU told it under load"][name] = None
    for name in (name for name in COUNTERS if any(name not in one["before"] for one in sensors)):
        found["not every GPU counts them"][name] = None
    found["gpufleet has no such test"] |= dict.fromkeys(["the speed of disks, CPUs and the host's memory"])
    return {reason: list(subjects) for reason, subjects in found.items() if subjects}
