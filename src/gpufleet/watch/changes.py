"""What is news in a round: the faults that appear, change and clear, and the restarts in between."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gpufleet.report.entries import FAULTS
from gpufleet.watch.rounds import HostState, Key, Result, Round

Kind = Literal["appeared", "changed", "cleared", "restarted", "healing failed"]
# The check of a round that could not be made. It is of no host.
ROUND = "watch.round"
RUNNING = "service.running"


class Event(NamedTuple):
    kind: Kind
    result: Result


class _Judge:
    def __init__(self, before: Mapping[Key, Result], found: Round) -> None:
        self.before, self.known, self.watched = before, {"", *found.known}, {"", *found.watched}
        self.unjudged = set(found.unjudged)
        self.by_check: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in found.results:
            self.by_check[result.host, result.check].append(result)

    def is_hidden(self, fault: Result) -> bool:
        """Whether it is absent only because it could not be looked for. An unknown that is older hides nothing."""
        if fault.host not in self.watched:
            return fault.host in self.known
        if {(fault.host, fault.check, fault.service), (fault.host, fault.check, "")} & self.unjudged:
            return True
        if fault.gpus and any(one.status == "fail" for one in self.by_check[fault.host, "gpu.count"]):
            return True  # it may be the one that is gone
        unknowns = [one for one in self.by_check[fault.host, fault.check] if one.status == "unknown"]
        return fault.status != "unknown" and any(
            one.service in ("", fault.service)
            and (one.key not in self.before or self.before[one.key].since > fault.since)
            for one in unknowns
        )

    def cleared(self, fault: Result) -> Event:
        now = [one for one in self.by_check[fault.host, fault.check] if one.service in ("", fault.service)]
        why = next((one.message for one in now if one.status == "skip"), None) if len(now) == 1 else None
        why = why if fault.host in self.known else "the host has left the inventory"
        message = fault.message.partition("\n")[0] + (f" (no longer checked: {why})" if why else "")
        return Event("cleared", fault.model_copy(update={"message": message, "fix": ""}))


def advance(before: Mapping[Key, Result], found: Round, now: float) -> tuple[dict[Key, Result], list[Event]]:
    """Return the results that hold from now on, and what is to be told."""
    judge, after, events = _Judge(before, found), {}, []
    for result in (one for one in found.results if one.status != "skip"):
        old = before.get(result.key)
        was_faulty = old is not None and old.status in FAULTS
        if old and (old.status == result.status or (was_faulty and result.status == "unknown")):
            after[result.key] = old
        elif not (old and was_faulty and result.status == "pass" and judge.is_hidden(old)):
            after[result.key] = result.model_copy(update={"since": now})
            if result.status in FAULTS:
                events.append(Event("changed" if was_faulty else "appeared", result))
    for key, fault in before.items():
        if fault.status in FAULTS and (key not in after or after[key].status not in FAULTS):
            if key not in after and judge.is_hidden(fault):
                after[key] = fault
            else:
                events.append(judge.cleared(fault))
    return after, events


def restarts(before: Mapping[str, HostState], found: Round, events: list[Event]) -> Iterator[Event]:
    """Of hosts and services that were up in both rounds. What a check reports already is not told again."""
    told = {(one.host, one.service) for kind, one in events if kind != "cleared" and one.check == RUNNING}
    told |= {(one.host, one.service) for one in found.results if one.check == RUNNING and one.status == "fail"}
    told |= {(host, service) for host, check, service in found.unjudged if check == RUNNING}
    was_away = {one.host for kind, one in events if kind == "cleared" and one.check == "host.reachable"}
    for name, state in found.hosts.items():
        old = before.get(name)
        if old is None or name in was_away:
            continue
        if old.boot != state.boot:
            message, fix = "the host has rebooted since the last round", f"See why: invoke diagnose --host {name}"
            yield Event("restarted", Result(host=name, check="host.reachable", status="warn", message=message, fix=fix))
            continue
        for service, process in state.services.items():
            was = old.services.get(service)
            is_new = was and was.pid and process.pid and was.pid != process.pid and was.started == process.started
            if is_new and (name, service) not in told:
                message = f"{service} ended and came back since the last round"
                fix = f"See why: invoke diagnose --host {name}"
                yield Event(
                    "restarted",
                    Result(host=name, check=RUNNING, service=service, status="warn", message=message, fix=fix),
                )
