"""Giving each service of a host its ports."""

from itertools import chain

from gpufleet.services.base import Service
from gpufleet.snapshot.host import Snapshot


def allot_ports(specs: list[Service], snapshot: Snapshot | None) -> dict[str, dict[str, int]]:
    """Fixed ports first, then those that services have already, so that removing one moves no other."""
    ports = {spec.name: spec.fixed_ports() for spec in specs}
    taken = {port for spec in specs for _, port in spec.all_ports(ports[spec.name])}

    def block(spec: Service, key: str, first: int) -> set[int]:
        return {port for _, port in spec.all_ports({key: first})}

    def give(spec: Service, key: str, port: int) -> None:
        if key not in ports[spec.name] and not block(spec, key, port) & taken and max(block(spec, key, port)) < 65536:
            ports[spec.name][key] = port
            taken.update(block(spec, key, port))

    for spec in specs:
        before = snapshot.remembered(spec.name) if snapshot else None
        for key, (wanted, given) in before.allotted_ports.items() if before else ():
            if spec.wanted_ports().get(key) == wanted:
                give(spec, key, given)

    busy = {listener.port for listener in snapshot.listeners if not snapshot.is_ours(listener)} if snapshot else set()
    for spec in specs:
        for key, wanted in spec.wanted_ports().items():
            # Clients expect a first instance at upstream's port. If another program has it, that is a fault to report.
            if key == "port":
                give(spec, key, wanted)
            for port in chain(range(wanted, 65536), range(1024, 65536)):
                if key in ports[spec.name]:
                    break
                if not block(spec, key, port) & busy:
                    give(spec, key, port)
    return ports
