"""Telling the gateways which replicas serve, as the replicas' own hosts record it.

That record, and not the plan, is what holds during a rollout, under a limit and after a rollback.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, cast

import gevent
from gevent.lock import Semaphore
from pydantic import AfterValidator, BaseModel, Field, IPvAnyAddress, ValidationError

from gpufleet.agent.actions import rotation, routing
from gpufleet.agent.core.common import HostError
from gpufleet.agent.protocol.releases import HostRoutes
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import Plan
from gpufleet.rollout.deadlines import STOP_SECONDS, STORED_STEP_SECONDS
from gpufleet.services.base import LOOPBACK, Service, of_kind
from gpufleet.services.gateway import Gateway
from gpufleet.services.openai import OpenAIEngine
from gpufleet.services.spans import installed_spans
from gpufleet.settings import Invalid, Name, Port, Text, is_loopback, is_wildcard
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.snapshots import collect_snapshots

CALL_SECONDS = 20
# For a gateway that has answered before. One that never has is not asked twice.
FAILURES_TO_GIVE_UP = 3


def _unscoped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    if getattr(address, "scope_id", None):  # which may be any text
        raise ValueError("the address has a scope")
    return address


class _Route(BaseModel):
    """What a host says goes into the configuration of another, so it is held to these."""

    name: Name
    models: list[Text]
    address: Annotated[IPvAnyAddress, AfterValidator(_unscoped)]
    port: Port
    health_page: Annotated[str, Field(pattern=r"^/[\w/?=&.-]*$")]
    key: Annotated[str, Field(pattern=r"^[!-~]+$")] | None
    serving: bool


class _Routes(BaseModel):
    epoch: str
    serial: int
    replicas: list[_Route]


class Gateways:
    """All of the fleet's, for one command. One that cannot be told is reported, and holds nothing up."""

    def __init__(self, fleet: Fleet, plan: Plan, remotes: Mapping[str, Remote], lost: Collection[str] = ()) -> None:
        self.fleet, self.plan, self.remotes = fleet, plan, remotes
        self.hosts = [name for name in self._having(Gateway) if fleet.hosts[name].deployed]
        self._examined: dict[str, Snapshot | HostError] = {name: HostError("it does not answer") for name in lost}
        self._news: dict[str, HostRoutes] = {}
        self._forgotten: set[str] = set()
        self._told: dict[str, dict[str, HostRoutes]] = defaultdict(dict)
        self._attempts: Counter[str] = Counter(dict.fromkeys(self.hosts, 1))
        self._turns: dict[tuple[str, str], Semaphore] = defaultdict(Semaphore)

    def _having(self, kind: type[Service]) -> list[str]:
        return [name for name, found in self.fleet.services.items() if any(isinstance(one.spec, kind) for one in found)]

    def _snapshot(self, name: str) -> Snapshot:
        """The host may be outside the command's limit. Its prefix must be this inventory's all the same."""
        with self._turns["examine", name]:
            if not self.plan[name].snapshot and name not in self._examined:
                found, failures = collect_snapshots(self.fleet, self.remotes, [name], in_maintenance=True)
                self._examined |= {**found, **failures}
        snapshot = self.plan[name].snapshot or self._examined[name]
        if isinstance(snapshot, HostError):
            raise snapshot
        if snapshot.state.refusal and self.fleet.hosts[name].settings.managed:
            raise HostError(*snapshot.state.refusal)
        return snapshot

    def _learn(self, name: str, routes: HostRoutes) -> None:
        try:
            for replica in routes["replicas"]:
                if is_wildcard(replica["address"]):
                    replica["address"] = self._ip_of(name)
            checked = cast(HostRoutes, _Routes.model_validate(routes).model_dump(mode="json"))
        except (ValidationError, LookupError, TypeError):
            fix = f"Delete {self._snapshot(name).layout.rotation} there, and deploy it."
            raise HostError("the record of its replicas is damaged", fix) from None
        if not routing.is_older(checked, self._news.get(name)):
            self._news[name] = checked

    def _ip_of(self, name: str) -> str:
        snapshot, address = self._snapshot(name), self.fleet.hosts[name].settings.address
        found = snapshot.addresses.get(address or "")
        return (found and found.ip) or address or snapshot.ssh_address or LOOPBACK

    def _unmanaged(self, name: str) -> HostRoutes:
        """Such a host keeps no record, so the inventory is taken at its word."""
        routes: HostRoutes = {"epoch": "", "serial": 0, "replicas": []}
        for one in of_kind(self.plan[name].services, OpenAIEngine):
            try:
                key = one.spec.api_key.read(one.workspace) if one.spec.api_key else None
            except Invalid as error:
                raise HostError(str(error), error.fix) from None
            listen = self._snapshot(name).addresses.get(one.spec.listen_address() or "")
            routes["replicas"].append(
                {
                    "name": one.name,
                    "models": one.spec.served_names(managed=False),
                    "address": (listen and listen.ip) or self._ip_of(name),
                    "port": one.port,
                    "health_page": one.spec.health_page(one),
                    "key": key,
                    "serving": True,
                }
            )
        return routes

    def _read(self, name: str) -> None:
        if not self.fleet.hosts[name].settings.managed:
            return self._learn(name, self._unmanaged(name))
        return self._learn(name, self.remotes[name].call(rotation.current, CALL_SECONDS)(self._snapshot(name).layout))

    def _for(self, gateway: str, name: str) -> HostRoutes:
        """Another host's loopback port would be some other program on the gateway's."""
        routes = self._news[name]
        reached = [one for one in routes["replicas"] if name == gateway or not is_loopback(one["address"])]
        return routes | {"replicas": reached}

    def _tell(self, gateway: str, everything: bool = False, final: bool = False) -> list[str]:
        """All that it lacks in one call, so that a batch of hosts costs few reloads. Return the hosts that it knows."""
        with self._turns["tell", gateway]:
            news = {name: self._for(gateway, name) for name in self._news}
            due = {name: one for name, one in news.items() if everything or self._told[gateway].get(name) != one}
            while (due or everything) and self._attempts[gateway]:
                try:
                    update = self.remotes[gateway].call(routing.update, CALL_SECONDS)
                    kept = [name for name in self.fleet.hosts if name not in self._forgotten] if final else None
                    known = update(self._snapshot(gateway).layout, due, kept)
                except HostError as failure:
                    self._attempts[gateway] -= 1
                    if not self._attempts[gateway]:
                        message = f"warning: this gateway is no longer told which replicas serve: {failure.message}"
                        fix = f"When it is back: invoke deploy --limit {gateway}"
                        self.remotes[gateway].log(str(HostError(message, fix)))
                else:
                    self._attempts[gateway] = FAILURES_TO_GIVE_UP
                    self._told[gateway] |= due
                    return known
            return []

    def _publish(self, name: str, routes: HostRoutes) -> None:
        self._learn(name, routes)
        if routes["epoch"]:  # without, it has never had a replica
            on_each(self.hosts, self._tell)

    def _follow(self, name: str, serial: int) -> None:
        follow = self.remotes[name].call(rotation.follow, rotation.POLL_SECONDS + CALL_SECONDS)
        with suppress(HostError):  # `settle` has ended it, or the step's own call reports a host that is gone
            while True:
                routes = follow(self._snapshot(name).layout, serial)
                if routes["serial"] != serial:
                    self._publish(name, routes)
                    serial = routes["serial"]

    @contextmanager
    def following(self, name: str, snapshot: Snapshot, at_once: Collection[str] = ()) -> Iterator[None]:
        """While a step on that host stops and starts services, each replica is out of the gateways for its turn.

        Those in `at_once` go out before it, as must a replica that other hosts stop too.
        """
        if not self.hosts:
            yield
            return
        self._examined[name] = snapshot
        routes = self.remotes[name].call(rotation.follow, CALL_SECONDS)(snapshot.layout, None)
        self._publish(name, routes)  # a gateway that is down is found out before the host waits for it
        follower = gevent.spawn(self._follow, name, routes["serial"])
        try:
            if at_once:
                self.remotes[name].run(rotation.take_out, STOP_SECONDS)(snapshot.layout, list(at_once))
            yield
        except HostError:
            with suppress(HostError):  # the first failure is the one to report
                self.settle(name)
            raise
        else:
            self.settle(name)
            follower.join(CALL_SECONDS)

    def take_out_heads(self, name: str, snapshot: Snapshot, stopping: Collection[str]) -> None:
        """Before that host stops a follower whose head is to stop too, but perhaps only later."""
        for service, span in installed_spans(snapshot).items() if self.hosts else ():
            head = self.plan.get(span.hosts[0])
            if service not in stopping or head is None or head.host.name == name:
                continue
            if head.host.leaving or service not in (one.name for one in head.services):
                with suppress(HostError):  # a head that is gone gets no requests
                    layout = self._snapshot(head.host.name).layout
                    self.remotes[head.host.name].run(rotation.take_out, STOP_SECONDS)(layout, [service])
                    self._read(head.host.name)
                    on_each(self.hosts, self._tell)

    def settle(self, name: str) -> None:
        """Make the gateways right about that host's replicas and, if it has a gateway, that one about all."""
        if not self.hosts:
            return
        layout = self._snapshot(name).layout
        self._publish(name, self.remotes[name].call(rotation.settle, STORED_STEP_SECONDS)(layout))
        if name in self.hosts:
            self._fill(name)

    def forget(self, name: str, spared: Collection[str]) -> None:
        """Before that host loses all its services: whatever takes their ports must get no key and no prompt.

        The gateways in `spared` are being removed too.
        """
        self._forgotten.add(name)
        on_each([one for one in self.hosts if one not in spared], partial(self._tell, everything=True, final=True))

    def _fill(self, gateway: str) -> None:
        """A silent host keeps what the gateway knows of it, unless it is in maintenance."""
        self._attempts[gateway] = FAILURES_TO_GIVE_UP
        away = {name for name, host in self.fleet.hosts.items() if host.settings.maintenance}
        names = (set(self._having(OpenAIEngine)) - away).union(self._tell(gateway, everything=True))
        asked = [name for name in self.fleet.hosts if name in names]
        log = self.remotes[gateway].log
        for name, failure in on_each(asked, self._read)[1].items():
            if name in away:
                self._forgotten.add(name)
                continue
            message = f"warning: the gateway cannot learn the replicas of {name}: {failure.message}"
            log(str(HostError(message, f"When that is back: invoke deploy --limit {name}")))
        self._tell(gateway, everything=True, final=True)
        if not self._attempts[gateway]:
            raise HostError("its gateway does not take its routes", f"See why: invoke logs --limit {gateway}")
