"""Surveying hosts, and judging what is found."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.version import Version
from pydantic import SkipValidation, ValidationError

from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe import survey as probe
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.build import make_plan
from gpufleet.snapshot.hardware import Driver
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.reading import Reading
from gpufleet.snapshot.tooling import Torch
from gpufleet.stacks import cuda
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.reply import parse_snapshot
from gpufleet.transport.snapshots import PARTS_SHARE, patiently, probe_arguments
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding, unknown, warn
from gpufleet.validation.registry import Check


class Activity(Reading):
    percent: int | None = None
    celsius: int | None = None
    watts: int | None = None


class Environment(Reading):
    python: str
    owner: str
    torch: Torch | None
    pids: list[int]
    in_container: bool


class Surveyed(Reading):
    snapshot: SkipValidation[Snapshot]
    os: str
    kernel: str
    cpu: str
    activity: dict[str, Activity]
    ages: dict[int, float]
    users: dict[int, str]
    environments: list[Environment]
    unread: dict[str, str]


@dataclass(frozen=True)
class Fit:
    """Whether an environment's torch can use a host's GPUs. None where that does not apply, or is not known."""

    suits: bool | None
    reason: str
    check: str = ""
    """The one whose rule it breaks."""


def fit_of(torch: Torch | None, driver: Driver) -> Fit:
    if torch is None or not driver.working_gpus:
        return Fit(None, "no GPU" if torch else "no torch")
    if torch.cuda is None:
        return Fit(False, "it is built without CUDA")
    if Version(driver.version) < Version(least := cuda.least_driver(torch.cuda)):
        return Fit(
            False, f"CUDA {torch.cuda} needs driver {least}, and the host has {driver.version}", "driver.version"
        )
    if torch.code is None:
        return Fit(None, "it suits the driver; its architectures could not be read")
    displays = driver.display_gpus
    for gpu in (gpu for gpu in driver.working_gpus if gpu not in displays):
        if not cuda.runs(torch.code.binary, gpu.capability):
            if any(one <= gpu.capability for one in torch.code.ptx):
                return Fit(None, f"it has only PTX for {gpu.label}")
            return Fit(False, f"it is not compiled for {gpu.label}", "gpu.arch")
    return Fit(True, "it suits the driver and the GPUs")


def _of_environments(found: Surveyed) -> Iterator[Finding]:
    """Warnings, since the host itself is not at fault."""
    for one in found.environments:
        fit = fit_of(one.torch, found.snapshot.driver)
        if fit.check and one.torch:
            fix = "Install a torch that suits the host there" + ", or upgrade the driver" * (fit.check != "gpu.arch")
            message = f"torch {one.torch.version} of {one.python} cannot use the GPUs: {fit.reason}"
            yield replace(warn(message, f"{fix}."), check=fit.check)
    for place, reason in found.unread.items():
        finding = unknown(f"{place} was not searched for Python environments: {reason}", "Try a longer --timeout.")
        yield replace(finding, check="stack.packages")


@dataclass
class Survey:
    hosts: dict[str, Surveyed]
    failures: dict[str, HostError]
    findings: list[Finding]
    validation: Validation


def survey(fleet: Fleet, remotes: Mapping[str, Remote], checks: Mapping[str, Check], timeout: float) -> Survey:
    """The hosts are unmanaged and have no services, so the checks need no trial."""
    hosts: dict[str, Surveyed] = {}

    def ask(name: str, deadline: float) -> Snapshot:
        settings, asked = probe_arguments(fleet, fleet.hosts[name])["settings"], time.time()
        reply = remotes[name].call(probe.survey, deadline)(settings, deadline * PARTS_SHARE / probe.SNAPSHOT_SHARE)
        try:
            hosts[name] = found = Surveyed.model_validate({**reply, "snapshot": parse_snapshot(reply["snapshot"])})
        except (ValidationError, LookupError, TypeError):
            raise HostError("the host's answer is not a survey", "Try again.") from None
        if found.snapshot.clock:
            found.snapshot.clock.compare(asked, time.time())
        return found.snapshot

    snapshots, failures = on_each(fleet.hosts, lambda name: patiently(fleet.hosts[name], ask, timeout))
    validation = Validation(fleet, make_plan(fleet, snapshots), checks, failures, {})
    findings = validation.findings(list(fleet.hosts), [name for name, check in checks.items() if check.per != "group"])
    findings = [one for one in findings if one.status != "skip" or one.is_gap]
    for name in snapshots:
        ignored = fleet.hosts[name].settings.ignore_checks
        findings += [one.about(name) for one in _of_environments(hosts[name]) if one.check not in ignored]
    return Survey({name: hosts[name] for name in snapshots}, failures, findings, validation)
