"""The whole inventory: who calls whom, and the rules that span services and hosts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gpufleet.agent.actions import modelscope
from gpufleet.agent.core.layout import MODELSCOPE
from gpufleet.errors import UsageError, suggest
from gpufleet.fleet.host import SET_ADDRESS, FleetHost, InventoryIssue, parse_host
from gpufleet.fleet.replica_sets import ReplicaSet, replica_issues, replica_sets, with_replicas
from gpufleet.fleet.stacks import stack_issues
from gpufleet.graphs import reached
from gpufleet.services.base import DeclaredService, Service, ServicesByKind
from gpufleet.settings import Invalid, ModelRef, Secret, SecretSource, is_loopback, is_wildcard
from gpufleet.snapshot.records import Replica
from gpufleet.stacks.lock import Lockfile, load_locks


class InventoryError(UsageError):
    def __init__(self, mistakes: Iterable[InventoryIssue]) -> None:
        self.mistakes = list(mistakes)
        super().__init__("\n".join(["the inventory cannot be used", *map(str, self.mistakes)]))


@dataclass(frozen=True)
class Fleet:
    workspace: Path
    hosts: dict[str, FleetHost]
    services: dict[str, list[DeclaredService]]
    locks: dict[str, Lockfile]
    groups: Mapping[str, list[str]]
    """The inventory's own, without those that pyinfra adds."""
    sources: tuple[str, ...] = ()
    """The inventory's files."""

    def collective_groups(self) -> dict[str, str]:
        """One name for all hosts that groups join, directly or through others."""
        team = dict.fromkeys(self.hosts, "")
        for group, members in self.groups.items():
            names, joined = set(members), {team[name] for name in members} - {""}
            team = {name: group if name in names or old in joined else old for name, old in team.items()}
        return team

    @cached_property
    def replicas(self) -> dict[ModelRef, list[str]]:
        """The managed hosts that have each revision of a hub model."""
        found: dict[ModelRef, list[str]] = defaultdict(list)
        for name, host in self.hosts.items():
            for ref in dict.fromkeys(ref for spec in host.services.values() for ref in spec.model_refs()):
                if ref.from_hub and host.settings.managed:
                    found[ref].append(name)
        return dict(found)

    @cached_property
    def replica_sets(self) -> dict[str, ReplicaSet]:
        return replica_sets(self.hosts.values())

    def with_candidates(self, names: Collection[str]) -> list[str]:
        """Those hosts, and all that decide which replicas they get: those with an entry in common, and so on."""

        def rivals(entry: str) -> set[str]:
            return {spec.name for name in self.replica_sets[entry].entries for spec in offered[name]}

        offered = {name: host.placed_entries.values() for name, host in self.hosts.items()}
        entries = reached((spec.name for name in names for spec in offered[name]), rivals)
        found = {*names, *(name for entry in entries for name in self.replica_sets[entry].entries)}
        return [name for name in self.hosts if name in found]

    def with_placed(self, placed: Mapping[str, list[Replica]]) -> "Fleet":
        """The fleet with those replicas in the place of their entries. A host in maintenance keeps its entries."""
        if not placed:
            return self
        specs: dict[str, dict[str, list[Service]]] = defaultdict(lambda: defaultdict(list))
        for entry, replicas in placed.items():
            for replica in sorted(replicas, key=lambda one: (len(one.name), one.name)):
                for rank, name in enumerate(replica.hosts):
                    spec = self.replica_sets[entry].entries[name]
                    specs[name][entry].append(spec.as_follower() if rank else spec.as_replica(replica.name))
        hosts = {name: with_replicas(one, specs[name]) if one.deployed else one for name, one in self.hosts.items()}
        fleet = replace(self, hosts=hosts, services=_declared(hosts))
        for replica in (one for replicas in placed.values() for one in replicas if one.hosts[1:]):
            members = [one for name in replica.hosts for one in fleet.services[name] if one.name == replica.name]
            for member in members:
                member.members = members
        if mistakes := list(_link(fleet)):
            raise InventoryError(mistakes)
        return fleet

    def with_peers(self, names: Collection[str]) -> list[str]:
        """Those hosts, and the ones whose services call theirs or are called by them."""
        found = {
            peer.host
            for name in names
            for service in self.services[name]
            for peer in service.clients + service.upstreams
        }
        return self.with_candidates({*names, *found})

    def with_addressed(self, names: Collection[str]) -> list[str]:
        """Those hosts, and the ones whose addresses are in their services' settings or their firewalls."""
        found = {
            peer.host for name in names for one in self.services[name] for peer in one.spec.addressed(one.upstreams)
        }
        walled = [name for name in names if self.hosts[name].settings.peer_firewall is not None]
        found |= {peer.host for name in walled for one in self.services[name] for peer in one.clients}
        return self.with_candidates({*names, *found})

    def read_secret(self, host: str, key: str, secret: SecretSource) -> str:
        try:
            return secret.read(self.workspace)
        except Invalid as error:
            raise InventoryError([InventoryIssue(host, key, str(error), error.fix)]) from None

    def service_secrets(self, host: str) -> dict[str, dict[str, str]]:
        """The values, by service and key."""
        return {
            service.name: {
                key: self.read_secret(host, f"{service.place}.{key}", secret)
                for key, secret in service.spec.secrets().items()
            }
            for service in self.services[host]
        }

    def download_env(self, host: FleetHost, starting: str = "") -> dict[str, str]:
        """What the host's downloads run with, secrets included: `hub_token`, and the variables that start so."""
        env = {
            name: self.read_secret(host.name, f"download_env.{name}", value) if isinstance(value, Secret) else value
            for name, value in host.settings.download_env.items()
            if name.startswith(starting)
        }
        return env | self._hub_token(host)

    def _hub_token(self, host: FleetHost) -> dict[str, str]:
        """For the one hub that it is of, since the other must never see it. Older tokens have no prefix."""
        if not host.settings.hub_token:
            return {}
        token = self.read_secret(host.name, "hub_token", host.settings.hub_token)
        sources = {ref.source for spec in host.services.values() for ref in spec.model_refs() if ref.from_hub}
        if modelscope.TOKEN in host.settings.download_env:
            return {} if token.startswith("ms-") else {"HF_TOKEN": token}
        if token.startswith("hf_") or not (MODELSCOPE in sources or token.startswith("ms-")):
            return {"HF_TOKEN": token}
        if token.startswith("ms-") or sources == {MODELSCOPE}:
            return {modelscope.TOKEN: token}
        fix = f"Give it in download_env instead, as HF_TOKEN or as {modelscope.TOKEN}."
        raise InventoryError([InventoryIssue(host.name, "hub_token", "it could be for either of the two hubs", fix)])


def build_fleet(
    data: Mapping[str, Mapping[str, Any]],
    workspace: Path,
    check_ids: Collection[str],
    groups: Mapping[str, list[str]] | None = None,
    sources: tuple[str, ...] = (),
) -> Fleet:
    """Validate each host's data, and report every mistake at once."""
    mistakes: list[InventoryIssue] = []
    hosts = {name: parse_host(name, values, mistakes) for name, values in data.items()}
    fleet = Fleet(workspace, hosts, _declared(hosts), load_locks(workspace), groups or {}, sources)
    # A service that did not parse is absent, and its peers would be blamed for that.
    if not mistakes:
        mistakes += [*_link(fleet), *replica_issues(fleet.replica_sets, hosts)]
    for host in hosts.values():
        mistakes += _unknown_checks(host, check_ids)
        mistakes += stack_issues(fleet.locks, host)
        mistakes += _clashes(host)
        mistakes += _unreachable_address(fleet, host)
    if mistakes:
        raise InventoryError(mistakes)
    return fleet


def _declared(hosts: Mapping[str, FleetHost]) -> dict[str, list[DeclaredService]]:
    return {
        name: [DeclaredService(name, place, spec, host.settings.managed) for place, spec in host.services.items()]
        for name, host in hosts.items()
    }


def _link(fleet: Fleet) -> Iterator[InventoryIssue]:
    everything = [service for services in fleet.services.values() for service in services]
    directory: ServicesByKind = defaultdict(list)
    for service in everything:
        directory[type(service.spec)].append(service)
    for service in everything:
        try:
            service.spec.verify(service)
            service.upstreams += service.spec.upstreams(service, directory)
        except Invalid as error:
            yield InventoryIssue(service.host, f"{service.place}.{error.key}".strip("."), str(error), error.fix)
        for upstream in service.upstreams:
            upstream.clients.append(service)


def _unknown_checks(host: FleetHost, check_ids: Collection[str]) -> Iterator[InventoryIssue]:
    for check_id in host.settings.ignore_checks:
        if check_id not in check_ids:
            yield InventoryIssue(
                host.name, "ignore_checks", f"unknown check {check_id!r}", suggest(check_id, check_ids)
            )


def _clashes(host: FleetHost) -> Iterator[InventoryIssue]:
    names: dict[str, str] = {}
    ports: dict[int, str] = {}
    for place, service in host.services.items():
        if names.setdefault(service.name, place) != place:
            message = f"the name {service.name!r} is used twice, also by {names[service.name]}"
            yield InventoryIssue(host.name, f"{place}.name", message, "Give each service of a host its own name.")
        for key, port in service.all_ports(service.fixed_ports()):
            if ports.setdefault(port, f"{place}.{key}") != f"{place}.{key}":
                message = f"port {port} is used twice, also by {ports[port]}"
                yield InventoryIssue(host.name, f"{place}.{key}", message, "Give one of them another port.")
        if host.settings.device == "cpu" and (given := service.gpu_request().given_as):
            yield InventoryIssue(
                host.name, f"{place}.{given}", 'the host has "device": "cpu"', f"Remove {given}, or change device."
            )


def _unreachable_address(fleet: Fleet, host: FleetHost) -> Iterator[InventoryIssue]:
    address = host.settings.address
    if address and is_wildcard(address):
        yield InventoryIssue(host.name, "address", f"nobody can call {address}", SET_ADDRESS)
    elif is_loopback(address) if address else host.local:
        for service in fleet.services[host.name]:
            if client := next((client for client in service.clients if client.host != host.name), None):
                message = f"{address or '127.0.0.1'} is a loopback address, but {client.host} must reach {service.name}"
                yield InventoryIssue(host.name, "address", message, SET_ADDRESS)
                return
