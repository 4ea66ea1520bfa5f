"""Waiting until an engine's Prometheus metrics show that it has no requests."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from ..core.common import HostError
from ..trials.openai import token_of
from ..trials.web import CALL_SECONDS, Refused, Silent, answers, fetch, refusal

if TYPE_CHECKING:
    from ..protocol.results import ApiKey, Result

POLL_SECONDS = 0.25
# A request is in no gauge while its prompt is tokenized, or while the end of its answer is on its way.
QUIET_SECONDS = 1.0
SILENT_CALLS = 3
# One step on a long prompt may take this long on a CPU, and no metric moves meanwhile.
LEAST_STALL_SECONDS = 30.0
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(?:\{.*\})?[ \t]+([-+]?[\d.]+(?:[eE][-+]?\d+)?)", re.MULTILINE)


def _samples(url: str, gauges: list[str], token: str | None) -> list[tuple[str, float]]:
    """Those in the gauges' namespace. Others, such as the process's CPU time, move in a frozen engine too."""
    status, text = fetch(f"{url}/metrics", CALL_SECONDS, token=token)
    if status != 200:
        raise refusal(f"{url}/metrics", status, text)
    namespaces = tuple(re.split("[:_]", gauge)[0] for gauge in gauges)
    found = [(name, float(value)) for name, value in _SAMPLE.findall(text) if name.startswith(namespaces)]
    if missing := sorted(set(gauges) - {name for name, _ in found}):
        raise HostError(f"{url}/metrics lacks {', '.join(missing)}")
    return found


def _greet(url: str, statuses: list[int]) -> None:
    """So that another program on the port does not get the key, and a process that is stopped is not waited for."""
    for left in reversed(range(SILENT_CALLS)):
        try:
            answers(url, CALL_SECONDS, statuses)
        except Silent:
            if not left:
                raise
        else:
            return


def drain(url: str, page: str, statuses: list[int], gauges: list[str], key: ApiKey | None, timeout: float) -> Result:
    """An engine whose metrics stand still for half of `timeout` is frozen, and will finish nothing."""
    began = moved = time.monotonic()
    stall = max(timeout / 2, LEAST_STALL_SECONDS)
    idle_since: float | None = None
    last: list[tuple[str, float]] | None = None
    samples = None
    while True:
        try:
            if samples is None:
                _greet(url + page, statuses)
            try:
                samples = _samples(url, gauges, token_of(key))
            except Silent:  # some engines report only between two steps
                samples = None
        except Refused:  # it has exited, and so has no requests
            return {}
        now = time.monotonic()
        if samples is not None and samples != last:
            last, moved = samples, now
        if samples is not None and not any(value for name, value in samples if name in gauges):
            idle_since = idle_since or now
            if now - idle_since >= QUIET_SECONDS:
                return {}
        elif now - began > timeout:
            raise HostError(f"it still has requests after {timeout:.0f} s (`drain_timeout`)")
        elif now - moved > stall:
            raise HostError(f"its requests have made no progress for {stall:.0f} s")
        else:
            idle_since = None
        time.sleep(POLL_SECONDS)
