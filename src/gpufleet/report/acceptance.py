"""The acceptance report of an onboarding, as JSON and as a page to print and sign."""

import os
import socket
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.text import Text

from gpufleet.agent.protocol.load import Machine
from gpufleet.errors import UsageError
from gpufleet.fleet.identity import git
from gpufleet.plan.model import HostPlan
from gpufleet.report.entries import tally
from gpufleet.report.plots import HEIGHT, WIDTH, plots
from gpufleet.report.templates import render
from gpufleet.report.terminal import as_json, show
from gpufleet.resources import BUNDLED
from gpufleet.snapshot.hardware import Gpu
from gpufleet.transport.identity import user_name
from gpufleet.validation.acceptance import reasons_against
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.load.outcome import Comparison, HostLoad, Load
from gpufleet.validation.topology import device_of, way_of_gpus
from gpufleet.validation.waivers import NO_LOAD, ORDERED, Waiver, not_measured, untested_gpus, waivers_of

EARLIER = "earlier"


def _operator() -> str:
    return f"{os.environ.get('SUDO_USER') or user_name()}@{socket.gethostname()}"


def _version() -> str:
    """A clone has one version number for many commits."""
    commit = git(BUNDLED, "describe", "--always", "--dirty") if (BUNDLED / ".git").exists() else []
    return f"{version('gpufleet')} ({commit[0]})" if commit else version("gpufleet")


def _rate(one: Comparison) -> dict[str, Any]:
    return {
        **asdict(one.measurement),
        "check": one.check,
        "status": one.verdict,
        "references": [asdict(reference) for reference in one.references],
        "causes": [cause.message for cause in one.causes],
    }


@dataclass(frozen=True)
class AcceptanceReport:
    name: str
    findings: list[Finding]
    validation: Validation
    load: Load | None
    """None if the onboarding ended before its burn-in."""
    machine: Machine | None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def plan(self) -> HostPlan:
        return self.validation.plan[self.name]

    @property
    def reasons(self) -> list[Finding]:
        return reasons_against(self.findings)

    @property
    def waivers(self) -> list[Waiver]:
        return [*[Waiver("burn-in", NO_LOAD)] * bool(self.load and not self.load.minutes), *waivers_of(self.plan.host)]

    @property
    def untested(self) -> str | None:
        return untested_gpus(self.plan, self.load)

    @property
    def verdict(self) -> str:
        if self.reasons:
            return "REFUSED"
        if self.untested:
            return "ACCEPTED WITHOUT ITS GPU TESTS"
        return "ACCEPTED WITH WAIVERS" if self.waivers else "ACCEPTED"

    @property
    def comparisons(self) -> list[Comparison]:
        return self.load.comparisons.get(self.name, []) if self.load else []

    @property
    def _own_load(self) -> HostLoad:
        return (self.load and self.load.hosts.get(self.name)) or HostLoad(minutes=0)

    @property
    def _gpus(self) -> list[Gpu]:
        return self.plan.snapshot.driver.gpus if self.plan.snapshot else []

    def _topology(self) -> list[list[str]]:
        snapshot, nvlinked = self.plan.snapshot, self.machine["nvlinked"] if self.machine else {}
        gpus = snapshot.driver.working_gpus if snapshot else []
        return [
            ["" if one is other else way_of_gpus(one, other, snapshot, nvlinked) for other in gpus]
            for one in gpus
            if snapshot
        ]

    def document(self) -> dict[str, Any]:
        plan, burn = self.plan, self._own_load.gpus
        driver = plan.snapshot.driver if plan.snapshot and not plan.snapshot.driver.error else None
        gaps = not_measured(plan, self.findings, self.validation.checks, self.load)
        return {
            "host": self.name,
            "accepted": not self.reasons,
            "verdict": self.verdict,
            "time": self.time.isoformat(timespec="seconds"),
            "operator": _operator(),
            "version": _version(),
            "stack": plan.installed_torch.name if plan.installed_torch else None,
            "driver": driver and driver.version,
            "gpus": [
                gpu.model_dump(include={"index", "name", "uuid", "total_mib", "pci", "vbios"}) for gpu in self._gpus
            ],
            "machine": self.machine,
            "minutes": self.load.minutes if self.load else None,
            "simulated": self._own_load.is_simulated,
            "ignored": plan.host.settings.ignore_checks,
            "waivers": [waiver._asdict() for waiver in self.waivers],
            "not_measured": [{"subjects": subjects, "reason": reason} for reason, subjects in gaps.items()],
            "rates": list(map(_rate, self.comparisons)),
            "sensors": burn["sensors"] if burn else {},
            "reasons": [finding.to_json() for finding in self.reasons],
            "findings": [finding.to_json() for finding in self.findings],
        }

    def page(self, document: dict[str, Any]) -> str:
        sensors, snapshot = document["sensors"], self.plan.snapshot
        loaded = [gpu for gpu in self._gpus if gpu.uuid in sensors]
        names = list(dict.fromkeys(one.rate.name for one in self.comparisons))
        return render(
            "acceptance.html.j2",
            **document,
            report=self,
            tally=tally(self.findings),
            all_gpus=self._gpus,
            loaded=loaded,
            began=self._own_load.began,
            ordered=self.plan.host.settings.thresholds.model_dump(include=ORDERED, exclude_none=True),
            nodes={gpu.index: device_of(gpu, snapshot).numa_node for gpu in self._gpus if snapshot},
            topology=self._topology(),
            comparisons=sorted(self.comparisons, key=lambda one: names.index(one.rate.name)),
            pairs={one.indexes: one for one in self.comparisons if one.rate.name == "peer_copy"},
            plots=list(plots({gpu.index: sensors[gpu.uuid]["samples"] for gpu in loaded})),
            size=(WIDTH, HEIGHT),
        )

    def write(self, folder: Path) -> Path:
        """Write it as JSON and as a page, and return the page's path."""
        stem, document = quote(self.name, safe="@"), self.document()
        texts = {folder / f"{stem}.json": as_json(document), folder / f"{stem}.html": [Text(self.page(document))]}
        _keep([path for path in texts if path.is_file()])
        for path, text in texts.items():
            show(text, str(path))
        return folder / f"{stem}.html"


def _keep(paths: list[Path]) -> None:
    """Move an earlier report aside, under the time at which it was written."""
    if not paths:
        return
    folder, written = paths[0].parent / EARLIER, datetime.fromtimestamp(paths[0].stat().st_mtime, UTC)
    stems = (f"{paths[0].stem}-{written:%Y%m%dT%H%M%SZ}{f'-{number}' * bool(number)}" for number in count())
    stem = next(one for one in stems if not any((folder / f"{one}{path.suffix}").exists() for path in paths))
    try:
        folder.mkdir(exist_ok=True)
        for path in paths:
            path.rename(folder / f"{stem}{path.suffix}")
    except OSError as error:
        raise UsageError(f"cannot keep the earlier report in {folder}: {error.strerror}") from None
