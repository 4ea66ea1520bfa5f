"""The stacks of one host, and which service runs in which."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.stacks import Locks, followers, under_classic_key
from gpufleet.plan.installed import current_stacks, lock_name, released_stack
from gpufleet.plan.model import StackPlan
from gpufleet.plan.ops import Needs, lacking, plan_build, unbuildable, without_bloom, without_nvcc
from gpufleet.plan.stack import NO_GPU_NEEDED, Choice, choose_for_host, choose_for_service, takes_gpus
from gpufleet.services import KINDS
from gpufleet.services.base import Service
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks.lock import Lockfile

# What a stack may have been built with, for a service that has since left it.
EARLIER_NEEDS = list(dict.fromkeys([Needs(), *map(Needs.of_kinds, KINDS), Needs.of_kinds(*KINDS)]))


def _choices(
    locks: Locks, host: FleetHost, following: dict[str, Service], snapshot: Snapshot
) -> tuple[Choice | None, dict[str, Choice]]:
    """Choose for the host, and for each service by its place."""
    hosts = choose_for_host(locks, host, following.values(), snapshot) if host.has_host_stack else None
    choices = {
        place: choose_for_service(locks, host, spec, snapshot)
        for place, spec in host.services.items()
        if place not in following
    }
    # GPUs are given to all the services that ask for them, or to none.
    deciding = [hosts] if takes_gpus(following.values()) else [hosts, *choices.values()]
    on_gpus = any(choice and choice.on_gpu for choice in deciding)
    for place, spec in host.services.items():
        on_gpu = on_gpus and takes_gpus([spec])
        if hosts and place in following:
            reason = hosts.reason if on_gpu == hosts.on_gpu else NO_GPU_NEEDED
            choices[place] = replace(hosts, on_gpu=on_gpu, reason=reason, passed_over={})
        elif choices[place].on_gpu != on_gpu:
            choices[place] = choose_for_service(locks, host, spec, snapshot, on_gpu)
    return hosts, choices


class HostStacks:
    """They are named even where there are problems, so that the rest of the plan can be shown.

    A service stays in the stack that it runs in while that has all it needs. So what another needs never restarts it.
    """

    def __init__(self, locks: Locks, host: FleetHost, snapshot: Snapshot) -> None:
        self._host, self._snapshot, self._present = host, snapshot, current_stacks(snapshot)
        following = followers(locks, host)
        hosts, choices = _choices(locks, host, following, snapshot)
        self.own = self._hosts_stack(hosts, following) if hosts else None
        self.by_id = {self.own.id: self.own} if self.own else {}
        self.by_service: dict[str, StackPlan] = {}
        # Those without GPUs come last, since they can join the others' stacks.
        for place, spec in sorted(host.services.items(), key=lambda item: not takes_gpus([item[1]])):
            stack = self._services_stack(spec, choices[place], place in following and under_classic_key(place))
            self.by_service[spec.name] = self.by_id.setdefault(stack.id, stack)
        self.problems = [problem for one in [hosts, *choices.values()] if one for problem in one.problems]
        self.problems = self.problems or list(self._build_problems())
        notes = (note(stack) for stack in self.by_id.values() for note in (without_nvcc, without_bloom))
        self.notes = [] if self.problems else list(dict.fromkeys(filter(None, notes)))

    def _build_problems(self) -> Iterator[PlanProblem]:
        for spec in self._host.services.values():
            yield from lacking(self.by_service[spec.name], spec)
        for stack in self.by_id.values():
            yield from unbuildable(stack, self._ops(stack.lock, stack.on_gpus, stack is self.own))

    def _ops(self, lock: Lockfile, on_gpu: bool, is_hosts: bool) -> list[str] | None:
        """Return the inventory's ops for a stack. A service's stack on a GPU host's CPU goes without the GPUs' ops."""
        chosen = self._host.settings.deepspeed_ops
        if chosen and not (on_gpu or is_hosts or self._host.settings.device == "cpu"):
            return [op for op in chosen if op in lock.deepspeed_ops.get("cpu", [])]
        return chosen

    def _build(
        self, choice: Choice, needs: Needs, on_gpu: bool, before: str | None, is_hosts: bool = False
    ) -> StackPlan:
        """`before` is the id of the stack that it is, or replaces."""
        found = self._snapshot.stack if is_hosts else self._present.get(before or "")
        ops = self._ops(choice.lock, on_gpu, is_hosts)
        stack = plan_build(choice.lock, needs, ops, self._snapshot, on_gpu, found.build if found else None)
        reason = choice.reason if on_gpu == choice.on_gpu else "its services stay in the stack that they run in"
        return replace(stack, reason=reason, passed_over=choice.passed_over)

    def _with_id(
        self, wanted: str | None, choice: Choice, specs: Collection[Service], is_hosts: bool = False
    ) -> StackPlan | None:
        """Return the stack of that id, if it is a build of the chosen lock in which all those services can run."""
        if lock_name(wanted) != choice.lock.name:
            return None
        own, devices = Needs.of(*specs), [choice.on_gpu]
        if not takes_gpus(specs) and not (is_hosts and self._host.settings.deepspeed_ops):
            devices = [False, True] if choice.suits_gpus or choice.on_gpu else [False]
        builds = (
            self._build(choice, needs, on_gpu, wanted, is_hosts)
            for needs in dict.fromkeys(Needs(own.extras | more.extras, own.ops | more.ops) for more in EARLIER_NEEDS)
            for on_gpu in devices
        )
        return next((stack for stack in builds if stack.id == wanted), None)

    def _hosts_stack(self, choice: Choice, following: dict[str, Service]) -> StackPlan:
        """Give it what the services under the classic keys need, unless adding that would restart others."""
        classic = [spec for place, spec in following.items() if under_classic_key(place)]
        present = self._snapshot.release.stack if self._snapshot.release else None
        whole = self._build(choice, Needs.of(*classic), choice.on_gpu, present, is_hosts=True)
        staying = [one for one in following.values() if present and released_stack(self._snapshot, one.name) == present]
        if whole.id == present or not staying:
            return whole
        plain = [spec for spec in classic if Needs.of(spec) == Needs()]
        return self._with_id(present, choice, [*staying, *plain], is_hosts=True) or whole

    def _services_stack(self, spec: Service, choice: Choice, is_classic: bool) -> StackPlan:
        """Take the stack that it runs in, the host's, or another service's. Failing those, it gets a new one."""
        needs = Needs.of(spec)
        present, hosts = released_stack(self._snapshot, spec.name), self.own.id if self.own else None
        if self.own and is_classic and needs == Needs():
            # The host's stack becomes a build for GPUs with the first service that takes one.
            stays = present != hosts and self.own.on_gpus and not takes_gpus([spec])
            return (self._with_id(present, choice, [spec]) if stays else None) or self.own
        ids = [hosts, present] if is_classic else [present, hosts]
        if not choice.on_gpu and choice.suits_gpus:
            ids += {self._build(choice, needs, True, present).id} & self.by_id.keys()
        found = (self._with_id(one, choice, [spec]) for one in ids)
        return next(filter(None, found), None) or self._build(choice, needs, choice.on_gpu, present or hosts)
