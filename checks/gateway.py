"""Gateways."""

from collections.abc import Iterator

from gpufleet.agent.protocol.results import SeenRoute
from gpufleet.services.base import PlannedService, of_kind
from gpufleet.services.gateway import CERTIFICATE_CHECK, ROUTES, ROUTES_CHECK, Gateway
from gpufleet.services.gateway_secrets import RENEW, WARNING_DAYS, end_of
from gpufleet.services.openai import OpenAIEngine
from gpufleet.settings import is_wildcard, with_port
from gpufleet.validation import Finding, Host, Measurement, blocked, check, fail, ok, skip, warn

Front = PlannedService[Gateway]
Replica = PlannedService[OpenAIEngine]


def _is_as_planned(route: SeenRoute, replica: Replica) -> bool:
    """Where its host did not answer, its port and its address are only guesses."""
    is_there = route["port"] == replica.port and (is_wildcard(replica.bind) or route["address"] == replica.bind)
    same_names = route["models"] == replica.spec.served_names(replica.managed)
    return same_names and (is_there or not (replica.examined and replica.managed))


def _route_fault(gateway: Front, replica: Replica, route: SeenRoute | None) -> Finding | None:
    deploy = f"invoke deploy --limit {replica.host if replica.managed else gateway.host}"
    if route is None or route["state"] == "out":
        return fail(f"{gateway.name} does not route to {replica.label}", deploy)
    if not _is_as_planned(route, replica):
        return fail(f"{gateway.name} has an earlier address or earlier names of {replica.label}", deploy)
    address = with_port(route["address"], route["port"])
    if route["state"] != "up":
        is_key = route["check"].endswith(" 401")
        fix = deploy if is_key else f"Let {gateway.host} reach {address}."
        return fail(f"{gateway.name} finds {replica.label} down: {route['check'].strip()}", fix)
    if route.get("stranger", 401) != 401:
        message = f"{replica.label} takes requests with no key at {address}, past {gateway.name}"
        return fail(message, deploy) if replica.managed else warn(message, "Give it a key, and its api_key.")
    return None


def _own_fault(host: Host, replica: Replica) -> Finding | None:
    answers = [replica.spec.check_of(task) for task in replica.spec.tasks]
    return host.fault(replica, "service.running", "service.config", *answers)


@check(ROUTES_CHECK, services=Gateway, needs=["service.running"])
def reaches_its_replicas(host: Host, gateway: Front) -> Iterator[Finding]:
    """The gateway reaches exactly the planned replicas, and refuses strangers.

    The replicas refuse them too, and clients get to none of the engines' own pages. A replica that fails by itself is
    named by its own check.
    """
    found = host.result(gateway, ROUTES)
    if found["error"]:
        yield host.wedged(gateway, f"{gateway.name} does not tell its routes: {found['error']}")
        return
    routes = {(one["host"], one["name"]): one for one in found["replicas"]}
    planned = [one for one in of_kind(gateway.upstreams, OpenAIEngine) if not one.maintenance]
    faults = []
    for replica in planned:
        if fault := _route_fault(gateway, replica, routes.pop((replica.host, replica.name), None)):
            cause = _own_fault(host, replica)
            faults.append(blocked(cause) if cause else fault)
    for route in (route for route in routes.values() if route["state"] == "up"):
        message = f"{gateway.name} routes to {route['name']} on {route['host']}, which is not planned"
        cause = host.fault(route["host"], "service.config") if host.knows(route["host"]) else None
        limit = f"{route['host']},{host.name}" if host.knows(route["host"]) else host.name
        faults.append(blocked(cause) if cause else fail(message, f"invoke deploy --limit {limit}"))
    if (gateway.spec.api_keys and set(found["strangers"]) != {401}) or found["passed_on"]:
        what = (
            f"passes on {', '.join(found['passed_on'])}" if found["passed_on"] else "takes requests with no right key"
        )
        faults.append(fail(f"{gateway.name} {what}", host.deploy_again()))
    yield from faults
    if not faults:
        refusal = "refuses strangers" if gateway.spec.api_keys else "takes any local client"
        yield ok(f"{gateway.name} reaches {len(planned)} of {len(planned)} replicas, and {refusal}")


@check(CERTIFICATE_CHECK, services=Gateway, needs=["service.running"])
def certificate_lasts(host: Host, gateway: Front) -> Iterator[Finding]:
    """The certificate that the gateway presents has not expired.

    Less than 21 days to go are a warning.
    """
    found = host.result(gateway, ROUTES)
    if found["error"] or not found["certificate"]:
        yield skip(f"{gateway.name} {'could not be asked' if found['error'] else 'has no TLS'}")
        return
    from cryptography import x509

    left, end = end_of(x509.load_pem_x509_certificate(found["certificate"].encode()))
    message = f"the certificate of {gateway.name} {end}"
    seconds = [Measurement("certificate_left", round(left.total_seconds()), "seconds", {"service": gateway.name})]
    if left.days >= WARNING_DAYS:
        yield ok(message, measurements=seconds)
    else:
        yield (fail if left.days < 0 else warn)(message, RENEW, measurements=seconds)
