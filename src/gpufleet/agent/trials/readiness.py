"""Waiting until services answer, and telling why one does not."""

from __future__ import annotations

import math
import re
import time
from typing import TYPE_CHECKING

from .. import trials
from ..core.common import PROGRESS_SECONDS, START_LINE, HostError, say, tail
from ..core.layout import Layout
from ..probe import services
from ..probe.logs import of_services

if TYPE_CHECKING:
    from ..protocol.releases import Health, SeenService, ServiceHealth
    from ..protocol.results import Result

LINES_READ = 2000
LINES_SHOWN = 30
CRASHES_TO_GIVE_UP = 2
RETRIES_TO_GIVE_UP = 3
# Until a service has logged its start, the end of its log is that of its last run.
FIRST_LINE_SECONDS = 10
# Java's frames, and the answers to our own polls.
_NOISE = re.compile(
    r'^\s*at |"(GET /api/v1/chat/completions|GET /gpufleet/\w+|POST /list_models|POST /worker_get_status) HTTP/'
)
# Some name an error that might come.
_VLLM_WARNING = re.compile(r"WARNING \d\d-\d\d .*")


class Unready(HostError):
    def __init__(self, verdicts: dict[str, str]) -> None:
        fix = "Fix what the log shows (`invoke logs` has more). Then deploy again or, if no setting changed, restart."
        super().__init__("\n".join(f"{name} {verdict}" for name, verdict in verdicts.items()), fix)
        self.names = list(verdicts)


def _log_of(layout: Layout, name: str, seen: SeenService) -> str:
    return services.manager(layout, seen["manager"]).log(name, LINES_READ)


def _verdict(
    layout: Layout,
    name: str,
    service: ServiceHealth,
    seen: SeenService | None,
    result: Result,
    crashes: int,
    elapsed: float,
) -> str | None:
    """Why to wait no longer."""
    if seen is None:
        return "is not deployed"
    if crashes >= CRASHES_TO_GIVE_UP:
        return f"keeps exiting ({seen['exits'][-1]})"
    if result.get("patience") == 0:
        return f"fails its trial: {result['error']}"
    if seen["state"] == "stopped" or elapsed >= result.get("patience", math.inf):
        return f"does not answer: {result['error']}"
    if elapsed > service["start_timeout"]:
        return f"does not answer after {service['start_timeout']} s (`start_timeout`): {result['error']}"
    if service["retry_line"] and (seen["uptime"] or 0) > FIRST_LINE_SECONDS:
        since_start = _log_of(layout, name, seen).rpartition(START_LINE)[2]
        if since_start.count(service["retry_line"]) >= RETRIES_TO_GIVE_UP:
            return f"keeps losing its workers: {result['error']}"
    return None


def _excerpt(log: str) -> str:
    """The last error is often only an effect of the first."""
    errors = re.findall(r"\b[A-Z]\w*(?:Error|Exception): .*", _VLLM_WARNING.sub("", log.rpartition(START_LINE)[2]))
    lines = "\n".join(line for line in log.splitlines() if not _NOISE.search(line))
    end = "".join(f"\n    {line}" for line in tail(lines, LINES_SHOWN).splitlines() or ["(it is empty)"])
    return f"Its log ends:{end}" + (f"\nIts first error: {errors[0]}" if errors else "")


def wait(layout: Layout, wanted: Health, give_up_early: bool = False) -> None:
    """Return when every service passes its `ready` trials. Fail at its deadline, or once it plainly will not."""
    began = reported = time.monotonic()
    crashes_before = {name: len(seen["exits"]) for name, seen in services.observe(layout).items()}
    pending = dict(wanted)
    waited_for = set()
    verdicts: dict[str, str] = {}
    while pending and not (verdicts and give_up_early):
        observed = services.observe(layout)
        elapsed = time.monotonic() - began
        report = time.monotonic() - reported > PROGRESS_SECONDS
        for name, service in list(pending.items()):
            seen = observed.get(name)
            state, exits = (seen["state"], len(seen["exits"])) if seen else ("stopped", 0)
            result = next((result for result in trials.run(service["ready"]).values() if result["error"]), None)
            if result is None and state == "running":
                del pending[name]
                if name in waited_for:
                    say(f"{name} answers")
                continue
            waited_for.add(name)
            result = result or {"error": f"it is {state}"}
            verdict = _verdict(layout, name, service, seen, result, exits - crashes_before.get(name, 0), elapsed)
            if verdict:
                del pending[name]
                verdicts[name] = f"{verdict}. {_excerpt(_log_of(layout, name, seen))}" if seen else verdict
            elif report:
                say(f"waiting for {name} ({elapsed:.0f} s): {result['error']}")
        if report:
            reported = time.monotonic()
        if pending:
            time.sleep(min(0.5 + elapsed / 20, 3))  # a long start needs the CPU more than we need the news
    if verdicts:
        raise Unready(verdicts)


def logs_of_unready(layout: Layout, wanted: Health) -> dict[str, str]:
    unready = [
        name for name, one in wanted.items() if any(result["error"] for result in trials.run(one["ready"]).values())
    ]
    return of_services(layout, unready)
