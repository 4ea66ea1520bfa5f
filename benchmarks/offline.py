"""The parts that need no host."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import Run, Table, in_turn, require, timed
from gpufleet.report.findings import findings_text
from gpufleet.transport.reply import parse_snapshot
from tests.fakes import FakeFleet, driver, sized
from tests.support import BIN

LOG = "Loading the model\nRuntimeError: CUDA error: invalid device ordinal\n"


def start(runs: int) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_text(LOG)
        contenders = {
            "`gpufleet --help`": partial(timed, BIN / "gpufleet", "--help"),
            "`gpufleet diagnose`, of a short log, to its end": partial(
                timed, BIN / "gpufleet", "diagnose", Path(folder, "log"), status=1
            ),
        }
        found = in_turn(contenders, 3 * runs)
    return Table(["", "Time"], [[name, str(series)] for name, series in found.items()])


def _recorded(workers: int) -> tuple[Any, dict[str, str]]:
    worker = {"fastchat_workers": [{"name": "w", "model": "org/model"}], "peer_firewall": True}
    hosts = {"ctl": {"fastchat_controller": {}, "fastchat_api": {}, "peer_firewall": True}}
    fleet = FakeFleet(
        hosts | {f"gpu{number}": worker for number in range(workers)}, driver=driver([0] * 8), models=sized()
    )
    return fleet, {name: snapshot.model_dump_json() for name, snapshot in fleet.snapshots.items()}


def _judge(fleet: Any, documents: dict[str, str]) -> Run:
    began = time.monotonic()
    fleet.snapshots = {name: parse_snapshot(json.loads(text)) for name, text in documents.items()}
    findings = fleet.findings()
    lines = list(findings_text(findings, ok=True))
    seconds = time.monotonic() - began
    require({finding.status for finding in findings} == {"pass", "skip"}, f"not all is well: {lines[:3]}")
    return Run(seconds)


def snapshots(runs: int) -> Table:
    fleets = {str(count): _recorded(count - 1) for count in (20, 200, 2000)}
    table = Table(["Snapshots", "Parse, plan, check and report", "Calls between services"])
    for count, series in in_turn({count: partial(_judge, *one) for count, one in fleets.items()}, runs).items():
        table.add(count, series, len(fleets[count][0].validation.results))
    return table
