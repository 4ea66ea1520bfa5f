"""A validation as a round."""

import re
from collections.abc import Collection

from gpufleet.plan.model import HostPlan
from gpufleet.report.entries import FAULTS, ORDER
from gpufleet.text import printable
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.watch.rounds import HostState, Key, Process, Result, Round

# These fail on a host that is being changed, and those on others.
UPSET_BY_A_CHANGE = ("service.", "stack.", "model.", "extensions.", "toolkit.", "host.firewall", "host.state")
UPSET_FROM_AFAR = ("gateway.routes", "fastchat.registry", "model.commit", "group.uniform", "service.replicas")
LONGEST_MESSAGE = 2000


def is_being_changed(host: HostPlan) -> bool:
    return bool(host.snapshot and (host.snapshot.lease.holder or host.snapshot.lease.busy))


def _state(host: HostPlan) -> HostState | None:
    snapshot = host.snapshot
    if snapshot is None or is_being_changed(host) or {"services", "listeners"} & snapshot.errors.keys():
        return None
    found = {name: Process(pid=seen.pid, started=seen.started) for name, seen in snapshot.services.items()}
    found |= {
        one.name: Process(pid=one.listener.pid if one.listener else None, started=0)
        for one in host.services
        if not one.managed
    }
    ignored = "service.running" in host.host.settings.ignore_checks
    return HostState(boot=snapshot.boot, services={} if ignored else found)


def _result(finding: Finding) -> Result:
    gpus = re.match(r"(?:each of )?(GPU [\d,]+)\b", finding.message) if finding.status in FAULTS else None
    return Result(
        host=finding.host,
        check=finding.check,
        service=finding.service,
        gpus=gpus[1] if gpus else "",
        status=finding.status,
        message=printable(finding.message)[:LONGEST_MESSAGE],
        fix=printable(finding.fix),
    )


def summarise(
    findings: list[Finding], validation: Validation, returning: Collection[tuple[str, str]] = (), **given: object
) -> Round:
    """`returning` has the host and the name of each service that healing is about to put back."""
    plan, watched = validation.plan, list(dict.fromkeys(one.host for one in findings))
    changing = {name for name, host in plan.items() if is_being_changed(host)}

    def is_in_flux(one: Finding) -> bool:
        is_upset = one.host in changing and (bool(one.service) or one.check.startswith(UPSET_BY_A_CHANGE))
        return is_upset or bool(changing and one.check in UPSET_FROM_AFAR) or (one.host, one.service) in returning

    unjudged = {one: None for one in findings if one.cause or (one.status in FAULTS and is_in_flux(one))}
    results: dict[Key, Result] = {}
    for finding in sorted((one for one in findings if one not in unjudged), key=lambda one: ORDER.index(one.status)):
        result = _result(finding)
        results.setdefault(result.key, result)
    seen = {name: snapshot for name, host in plan.items() if (snapshot := host.snapshot)}
    return Round.model_validate(
        {
            "known": list(plan),
            "watched": watched,
            "results": list(results.values()),
            "unjudged": list({(one.host, one.check, one.service) for one in unjudged}),
            "measurements": [
                (one.host, one.check, number.name, number.unit, dict(number.labels), number.value)
                for one in findings
                for number in one.measurements
            ],
            "hosts": {name: state for name in watched if (state := _state(plan[name]))},
            "out": {name: list(one.withdrawn) for name, one in seen.items() if "withdrawn" not in one.errors}
            | {name: [] for name, host in plan.items() if not host.host.deployed},
            **given,
        }
    )
