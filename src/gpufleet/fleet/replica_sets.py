"""The entries with `fleet_replicas` or `span_hosts`, and the hosts that offer to run each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from gpufleet.agent.core.layout import entry_of
from gpufleet.fleet.host import FleetHost, InventoryIssue
from gpufleet.services.base import Service
from gpufleet.services.replicas import Replicated

# What makes entries of one name the same entry. A model may be in another folder on each host.
SHARED_KEYS = ("kind", "fleet_replicas", "span_hosts")
SPAN_KEYS = ("model", "revision", "model_source", "args")


@dataclass(frozen=True, eq=False)
class ReplicaSet:
    name: str
    entries: dict[str, Replicated]
    """By host, in the inventory's order."""

    @property
    def spec(self) -> Replicated:
        return next(iter(self.entries.values()))


def replica_sets(hosts: Iterable[FleetHost]) -> dict[str, ReplicaSet]:
    found: dict[str, dict[str, Replicated]] = defaultdict(dict)
    for host in hosts:
        for spec in host.placed_entries.values():
            found[spec.name][host.name] = spec
    return {name: ReplicaSet(name, entries) for name, entries in found.items()}


def _shared(spec: Replicated) -> dict[str, object]:
    values = {key: getattr(spec, key, None) for key in (*SHARED_KEYS, *SPAN_KEYS * (spec.span > 1))}
    return values | ({"gpu_count": spec.gpu_request().count} if spec.span > 1 else {})


def replica_issues(sets: Mapping[str, ReplicaSet], hosts: Mapping[str, FleetHost]) -> Iterator[InventoryIssue]:
    for host in hosts.values():
        for place, spec in host.placed_entries.items():
            entries = sets[spec.name].entries
            first = next(iter(entries))
            theirs = _shared(entries[first])
            if key := next((key for key, value in _shared(spec).items() if theirs.get(key) != value), None):
                fix = "Give all hosts the same value, or give this entry another name."
                yield InventoryIssue(host.name, f"{place}.{key}", f"{spec.name} has another {key} on {first}", fix)
            elif host.name == first and len(entries) < spec.span:
                message = f"{spec.name} spans {spec.span} hosts, but is in the entries of only {len(entries)}"
                yield InventoryIssue(host.name, f"{place}.span_hosts", message, "Add it to more hosts, or span fewer.")
            for other, service in host.services.items():
                if service is not spec and service.name != spec.name == entry_of(service.name):
                    message = f"{service.name!r} is the name of a further replica of {spec.name}"
                    yield InventoryIssue(host.name, f"{other}.name", message, "Give it another name.")


def with_replicas(host: FleetHost, replicas: Mapping[str, Iterable[Service]]) -> FleetHost:
    """The host with these in the place of its entries. `replicas` has them by the entry's name."""
    services: dict[str, Service] = {}
    placed = host.placed_entries
    for place, spec in host.services.items():
        for one in replicas.get(spec.name, ()) if place in placed else [spec]:
            services[place + one.name.removeprefix(spec.name)] = one
    return replace(host, services=services, offered=placed)
