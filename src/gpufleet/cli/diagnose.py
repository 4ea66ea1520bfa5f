"""diagnose."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe.logs import of_host
from gpufleet.diagnosis import diagnose_stream, diagnose_text
from gpufleet.diagnosis.judging import Diagnosis
from gpufleet.errors import UsageError
from gpufleet.text import printable

LOGS_SECONDS = 120


def _of_file(path: str) -> Diagnosis:
    if path == "-" and sys.stdin.isatty():
        print("gpufleet: paste the log, then press Ctrl-D", file=sys.stderr)
    try:
        if path == "-":
            return diagnose_stream(sys.stdin.buffer)
        with open(path, "rb") as file:
            return diagnose_stream(file)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _of_hosts(inventory: str, limit: str) -> tuple[dict[str, Diagnosis], dict[str, str], dict[str, HostError]]:
    """The diagnoses, why other logs could not be read, and the hosts that did not answer."""
    from gpufleet.cli.context import Context
    from gpufleet.transport.remote import on_each

    context = Context(inventory, limit)
    plan, failures = context.plan(with_peers=False)

    def read(name: str) -> Any:
        services, snapshot = plan[name].services, plan[name].snapshot
        assert snapshot
        pids = {one.name: one.listener.pid for one in services if not one.managed and one.listener and one.listener.pid}
        names = [one.name for one in services if one.managed]
        found = context.remotes[name].call(of_host, LOGS_SECONDS)(layout=snapshot.layout, names=names, pids=pids)
        found["unread"] |= {
            one.name: "its process was not found" for one in services if one.name not in {*names, *pids}
        }
        return found

    replies, lost = on_each([name for name in context.hosts if plan[name].snapshot], read)
    logs = {f"{log} on {name}": text for name, reply in replies.items() for log, text in reply["logs"].items()}
    unread = {f"{log} on {name}": why for name, reply in replies.items() for log, why in reply["unread"].items()}
    unread |= {
        name: "it is in maintenance" for name in context.hosts if not plan[name].snapshot and name not in failures
    }
    # A fault of the hardware comes before what it does to the services.
    order = sorted(logs, key=lambda name: not name.startswith("the kernel on "))
    return {name: diagnose_text(logs[name]) for name in order}, unread, failures | lost


def _lines(diagnoses: dict[str, Diagnosis]) -> Iterator[str]:
    for source, diagnosis in diagnoses.items():
        for cause in diagnosis.causes:
            yield f"{source}, line {cause.line}: {cause.check}: {cause.message}\n  > {cause.quote}\n  fix: {cause.fix}"
    if not any(diagnosis.causes for diagnosis in diagnoses.values()):
        yield from (f"{source}: no known cause\n  next: {found.next_step}" for source, found in diagnoses.items())


def diagnose(file: list[str], host: str | None, inventory: str, format: str) -> int:
    paths = dict.fromkeys(file or ([] if host else ["-"]))
    diagnoses = {"standard input" if path == "-" else path: _of_file(path) for path in paths}
    of_hosts, unread, failures = _of_hosts(inventory, host) if host else ({}, {}, {})
    diagnoses |= of_hosts
    causes = [asdict(cause) | {"source": source} for source, found in diagnoses.items() for cause in found.causes]
    unread |= {name: failure.message for name, failure in failures.items()}
    for source, why in unread.items():
        print(printable(f"{source}: not read: {why}"), file=sys.stderr)
    if format == "json":
        steps = [] if causes else list(dict.fromkeys(found.next_step for found in diagnoses.values()))
        print(json.dumps({"format": 1, "causes": causes, "next": steps, "unread": unread}, indent=1))
    else:
        for line in _lines(diagnoses):
            print(printable(line))
    return int(bool(causes or failures or not diagnoses))
