"""What a deploy would do to a host. `plan` prints this, and the deploy does it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpufleet.agent.core.common import human_size
from gpufleet.agent.core.drift import reasons_to_reload, reasons_to_start
from gpufleet.errors import PlanProblem
from gpufleet.plan.installed import current_stacks
from gpufleet.plan.mistaken_keys import mistaken_keys
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.services.archives import Archive
from gpufleet.services.base import Service, archives_of
from gpufleet.settings import HUGGINGFACE, ModelRef, in_workspace
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Firewall
from gpufleet.stacks.bundle import Bundle

# cu130 unpacks to 2.2 times the size of its packages. The rest is for caches and builds during the install.
UNPACKED_RATIO = 2.8
# Without CUDA's libraries, packages compress better.
LIGHT_UNPACKED_RATIO = 6


def _unpacked_size(stack: StackPlan) -> int:
    ratio = UNPACKED_RATIO if stack.lock.cuda else LIGHT_UNPACKED_RATIO
    return int(ratio * sum(package.size for package in stack.lock.packages))


def _with_ops(stack: StackPlan) -> str:
    if not stack.lock.deepspeed_ops:
        return ""
    ops, architectures = ", ".join(stack.build.ops) or "no ops", " and ".join(stack.build.architectures)
    return f", with {ops} for compute capability {architectures}" if architectures else f", with {ops}"


@dataclass
class Changes:
    plan: HostPlan
    snapshot: Snapshot
    workspace: Path

    @classmethod
    def of(cls, plan: HostPlan, workspace: Path) -> "Changes | None":
        """None for a host that deploys leave alone, or that did not answer."""
        return cls(plan, plan.snapshot, workspace) if plan.snapshot and plan.host.deployed else None

    @cached_property
    def bundle(self) -> Bundle | None:
        folder = self.plan.host.settings.bundle
        return Bundle(in_workspace(self.workspace, folder)) if folder else None

    def is_new(self, stack: StackPlan) -> bool:
        return stack.id not in self.snapshot.built_stacks

    @cached_property
    def stacks_due(self) -> list[StackPlan]:
        """Those to build or restore. The probe examines only the current ones, so others are verified before use."""
        present = current_stacks(self.snapshot)
        return [one for one in self.plan.stacks.values() if one.id not in present or present[one.id].changes]

    @property
    def stack_is_due(self) -> bool:
        return bool(self.stacks_due)

    @property
    def hub_stack(self) -> StackPlan | None:
        """The stack whose client downloads the models, if any are to come from Hugging Face."""
        needed = any(ref.source == HUGGINGFACE for ref in self.models)
        return self.plan.tools if needed and not self.plan.host.settings.bundle else None

    @cached_property
    def new_stacks(self) -> list[StackPlan]:
        return list(filter(self.is_new, dict.fromkeys(filter(None, [*self.plan.stacks.values(), self.hub_stack]))))

    @property
    def download_size(self) -> int:
        """Of the new stacks. A package that several have comes once."""
        sizes = {package.sha256: package.size for stack in self.new_stacks for package in stack.lock.packages}
        return sum(sizes[checksum] for checksum in sizes.keys() - self.snapshot.cached)

    @property
    def disk_needed(self) -> int:
        return self.download_size + sum(map(_unpacked_size, self.new_stacks))

    def _is_due(self, key: str) -> bool:
        return key in self.snapshot.models and self.snapshot.models[key].replace

    @property
    def models(self) -> list[ModelRef]:
        refs = dict.fromkeys(ref for service in self.plan.services for ref in service.spec.model_refs())
        return [ref for ref in refs if self._is_due(ref.label)]

    @cached_property
    def archives(self) -> list[Archive]:
        found = {
            item.file: item for service in self.plan.services for item in archives_of(service.spec, self.workspace)
        }
        return [archive for archive in found.values() if self._is_due(archive.file)]

    def users_of(self, item: ModelRef | Archive) -> list[str]:
        def loads(spec: Service) -> list[ModelRef] | list[Archive]:
            # A service with archives loads those, and not the models that they were built from.
            return archives_of(spec, self.workspace) or spec.model_refs()

        return [service.name for service in self.plan.services if item in loads(service.spec)]

    @cached_property
    def starts(self) -> dict[str, list[str]]:
        """The services to start or restart, each with its reasons."""
        starts = dict(self._own_starts)
        for service in (one for one in self.plan.services if self.plan.release and one.name not in starts):
            theirs = (
                Changes.of(self.plan.partners[one.host], self.workspace)
                for one in service.members
                if one is not service
            )
            if due := [one.plan.host.name for one in theirs if one and service.name in one._own_starts]:
                starts[service.name] = [f"it spans {due[0]}, where it starts anew"]
        return {name: reasons for name, reasons in starts.items() if name not in self.plan.withheld}

    @cached_property
    def _own_starts(self) -> dict[str, list[str]]:
        items: list[ModelRef | Archive] = [*self.models, *self.archives]
        reloading = {name for item in items for name in self.users_of(item)}
        # A stack that the probe did not examine, as when the release is damaged, is most likely whole.
        rebuilt = [one for one in self.stacks_due if self.is_new(one) or one.id in current_stacks(self.snapshot)]
        reloading |= {service.name for stack in rebuilt for service in self.plan.services_on(stack)}
        seen = {name: service.to_json() for name, service in self.snapshot.services.items()}
        for name, service in seen.items():
            service["outdated"] |= name in reloading
        entries = self.plan.release["services"] if self.plan.release else []
        entries = [entry for entry in entries if entry["name"] not in self.plan.withheld]
        return {entry["name"]: why for entry in entries if (why := reasons_to_start(entry, seen.get(entry["name"])))}

    @cached_property
    def reloads(self) -> dict[str, list[str]]:
        """The services that go on running and read some files again, each with its reasons."""
        entries = self.plan.release["services"] if self.plan.release else []
        return {
            one["name"]: why
            for one in entries
            if "reload" in one and one["name"] not in self.starts
            if (why := reasons_to_reload(one, self.snapshot.services[one["name"]].to_json()))
        }

    @property
    def removals(self) -> list[str]:
        planned = {service.name for service in self.plan.services}
        return [name for name in self.snapshot.services if name not in planned]

    @property
    def release_is_due(self) -> bool:
        """It is due too if it is current, but was never seen to come up."""
        present = {self.snapshot.release.id if self.snapshot.release else None, self.snapshot.history.good}
        differs = self.plan.release and (present != {self.plan.release["id"]} or self.snapshot.state.damaged("release"))
        unlinked = self.plan.release and self.plan.stack and not self.snapshot.stack
        return bool(self.starts or self.reloads or self.removals or differs or unlinked or self.new_drain_timeouts)

    @property
    def new_drain_timeouts(self) -> list[str]:
        """The services whose stored drain has another deadline. That is no part of a release's id."""
        stored = {name: seen.drain_timeout for name, seen in self.snapshot.services.items() if seen.drain_timeout}
        planned = [one for one in self.plan.services if self.plan.release and one.name in stored]
        drains = {one.name: one.spec.drain_action(one) for one in planned}
        return [name for name, drain in drains.items() if drain and drain.timeout != stored[name]]

    @property
    def records_are_due(self) -> bool:
        """Some are damaged, or they do not yet say that the prefix is this inventory's."""
        return bool(self.snapshot.state.faults or (self.snapshot.installed and self.snapshot.state.is_unclaimed))

    @property
    def placements_are_due(self) -> bool:
        return self.plan.placements != self.snapshot.placements

    @property
    def notes(self) -> list[PlanProblem]:
        """What does not stop a deploy."""
        return [*self.plan.notes, *(note for note, stops in mistaken_keys(self.plan.host, self.removals) if not stops)]

    @property
    def firewall_is_due(self) -> bool:
        return self.plan.firewall != self.snapshot.firewall or bool(self.snapshot.state.damaged("firewall"))

    @property
    def interim_firewall(self) -> Firewall | None:
        """For while the hosts switch, when some run the old release and some the new."""
        old, new = self.snapshot.firewall, self.plan.firewall
        return new.joined_with(old) if old and new else new or old

    def steps(self) -> Iterator[str]:
        yield from (f"fix its records: {fault.message}" for fault in self.snapshot.state.faults)
        if self.snapshot.installed and self.snapshot.state.is_unclaimed:
            yield "record that the prefix is this inventory's"
        obtain = "upload from the bundle" if self.bundle else "download"
        if self.download_size:
            names = dict.fromkeys(stack.lock.name for stack in self.new_stacks)
            yield f"{obtain} {human_size(self.download_size)} of packages for {', '.join(names)}"
        for stack in self.new_stacks:
            place = f"{self.snapshot.layout.prefix} ({human_size(_unpacked_size(stack))} of disk)"
            yield f"install the stack {stack.lock.name} in {place}{_with_ops(stack)}"
        present = current_stacks(self.snapshot)
        for stack in (stack for stack in self.stacks_due if stack.id in present):
            yield from (f"restore the stack {stack.lock.name}: {one.message}" for one in present[stack.id].changes)
        yield from (f"{obtain} the model {ref.label}" for ref in self.models)
        yield from (f"{'build' if item.recipe else 'upload'} the archive of {item.name}" for item in self.archives)
        if self.firewall_is_due:
            wall = self.plan.firewall
            yield (
                f"close port {', '.join(map(str, wall.ports))} to all but its peers" if wall else "remove the firewall"
            )
        if self.placements_are_due:
            yield f"record where the replicas of {', '.join(self.plan.placements or self.snapshot.placements)} are"
        yield from (f"remove {name}: it {self.plan.why_not_planned(name)}" for name in self.removals)
        for name, reasons in self.starts.items():
            running = name in self.snapshot.services and self.snapshot.services[name].pid
            yield f"{'restart' if running else 'start'} {name}: {'; '.join(reasons)}"
        yield from (f"reload {name}: {'; '.join(reasons)}" for name, reasons in self.reloads.items())
        yield from (f"record the new drain_timeout of {name}" for name in self.new_drain_timeouts)
        if self.release_is_due and not (
            self.starts or self.reloads or self.removals or self.plan.stack in self.stacks_due
        ):
            yield "write a new release, and restart nothing"
