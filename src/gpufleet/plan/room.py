"""Whether a host has room for some replicas, judged by planning it with them."""

from collections.abc import Iterator, Mapping

from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.replica_sets import with_replicas
from gpufleet.plan.addresses import locate
from gpufleet.plan.changes import Changes
from gpufleet.plan.equipping import equip
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.refusals import disk_refusals, port_problems
from gpufleet.services.base import DeclaredService
from gpufleet.settings import ModelRef
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.models import ModelSize

# What another host may well not have against a replica.
MISFITS = ("gpu.ids", "gpu.memory", "gpu.arch", "model.loadable", "host.memory")


def known_sizes(fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> dict[ModelRef, ModelSize]:
    """Of hub models, as any host has them. So a validation, which asks no hub, places as a deploy does."""
    sizes = (
        (ref, snapshots[name].size_of(ref))
        for ref, hosts in fleet.replicas.items()
        for name in hosts
        if name in snapshots
    )
    return {ref: size for ref, size in sizes if not size.error}


class Room:
    """A host's plan with `replicas`, which has their names by the entry's."""

    def __init__(
        self,
        fleet: Fleet,
        name: str,
        snapshot: Snapshot,
        replicas: Mapping[str, list[str]],
        sizes: Mapping[ModelRef, ModelSize],
    ) -> None:
        specs = {
            entry: [fleet.replica_sets[entry].entries[name].as_replica(one) for one in names]
            for entry, names in replicas.items()
        }
        host = with_replicas(fleet.hosts[name], specs)
        self.plan, self.snapshot = HostPlan(host, snapshot, None), snapshot
        locate(fleet, self.plan, [DeclaredService(name, place, spec, True) for place, spec in host.services.items()])
        for service in self.plan.services:
            service.sizes |= {ref: sizes[ref] for ref, size in service.sizes.items() if size.error and ref in sizes}
        equip(fleet, self.plan, snapshot)
        self._changes = Changes(self.plan, snapshot, fleet.workspace)

    def _problems(self, replica: str) -> Iterator[str]:
        service = next(one for one in self.plan.services if one.name == replica)
        problems: list[PlanProblem] = [*self.plan.problems, *port_problems(service, self.snapshot)]
        yield from (one.message for one in [*problems, *disk_refusals(self._changes)])
        states = (self.snapshot.models.get(ref.label) for ref in service.sizes)
        yield from (state.fault for state in states if state and state.fault and not state.replace)

    def refusal(self, replica: str) -> str | None:
        """In one line, why it cannot have that one as a new replica."""
        return next(
            (message.partition("\n")[0].removeprefix(f"{replica}: ") for message in self._problems(replica)), None
        )

    def has_outgrown(self, replica: str) -> bool:
        """It no longer fits, although its GPUs are well and all its own. So the inventory asks for more than it did."""
        before, gpus = self.snapshot.remembered(replica), {gpu.uuid: gpu for gpu in self.snapshot.driver.gpus}
        if not before or not any(one.check in MISFITS and not one.unmeasured for one in self.plan.problems):
            return False
        occupancy = Occupancy(self.plan)
        return all(
            one in gpus and occupancy.is_healthy(gpus[one]) and occupancy.is_free(gpus[one]) for one in before.gpus
        )

    def likeness(self, replica: str) -> tuple[str, ...]:
        """What the members of a replica that spans hosts must have in common."""
        service = next(one for one in self.plan.services if one.name == replica)
        return service.lock.name if service.lock else "", *(gpu.name for gpu in service.gpus)
