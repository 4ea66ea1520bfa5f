"""From the fleet and the snapshots to the plan."""

from collections.abc import Mapping

from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.addresses import address_problems, locate
from gpufleet.plan.commits import pin_commits
from gpufleet.plan.equipping import equip
from gpufleet.plan.firewall import plan_firewall
from gpufleet.plan.handover import plan_handovers
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.placement import place
from gpufleet.plan.release import choose_manager, entries_without_wait, make_release, privilege_problems, process_of
from gpufleet.plan.replicas import spread_replicas
from gpufleet.plan.spans import join_members, open_ranks, span_problems
from gpufleet.plan.spread import Spread
from gpufleet.plan.withdrawals import judge_withdrawals
from gpufleet.services.base import DeclaredService, PlannedService
from gpufleet.snapshot.host import Snapshot


def make_plan(
    fleet: Fleet,
    snapshots: Mapping[str, Snapshot],
    replicas: Mapping[str, Snapshot] = {},
    spreads: Mapping[str, Spread] | None = None,
) -> Plan:
    """Every host gets a plan. One without a snapshot gets only its services' ports and addresses.

    `replicas` has the snapshots of further hosts, of which only the models' commits count. `spreads` keeps the
    replicas where an earlier plan put them.
    """
    spreads = spreads or spread_replicas(fleet, snapshots)
    plan = _located(fleet.with_placed({name: one.replicas for name, one in spreads.items()}), snapshots)
    join_members(plan)
    plan_handovers(fleet, plan, spreads)
    deployed = [(host, host.snapshot) for host in plan.values() if host.snapshot and host.host.deployed]
    for host, snapshot in deployed:
        equip(fleet, host, snapshot)
    for host, snapshot in deployed:  # after all are equipped, since a replica may span several
        _complete(host, snapshot)
        host.firewall = plan_firewall(host, snapshot, plan)
    for host in plan.values():
        if not host.host.deployed and host.on_gpus:
            host.problems = place(Occupancy(host))
    judge_withdrawals(plan)
    pin_commits(fleet, plan, {**replicas, **snapshots})
    return plan


def _located(fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> Plan:
    remembered = {
        name: address
        for snapshot in snapshots.values()
        if snapshot.release
        for name, address in snapshot.release.addresses.items()
    }
    plan: Plan = {}
    placed: dict[DeclaredService, PlannedService] = {}
    for name, host in fleet.hosts.items():
        snapshot = snapshots.get(name)
        address = host.settings.address or (snapshot.ssh_address if snapshot else remembered.get(name))
        plan[name] = HostPlan(host, snapshot, address)
        locate(fleet, plan[name], fleet.services[name])
        placed |= dict(zip(fleet.services[name], plan[name].services, strict=True))
    for declared, service in placed.items():
        service.upstreams = [placed[upstream] for upstream in declared.upstreams]
        service.clients = [placed[client] for client in declared.clients]
        service.members = [placed[member] for member in declared.members]
    return plan


def _complete(plan: HostPlan, snapshot: Snapshot) -> None:
    for service in plan.services:
        plan.notes += [*service.spec.remarks(service), *service.spec.unjudged(service)]
    plan.notes += open_ranks(plan)
    problems = [*plan.problems, *privilege_problems(plan, snapshot)]
    problems += [*address_problems(plan.host, plan.services, snapshot), *span_problems(plan)]
    plan.problems = list(dict.fromkeys(problems))
    for service in plan.services:
        service.process = process_of(service, plan)
    if not plan.problems:
        manager = choose_manager(plan, snapshot)
        plan.release = make_release(plan, plan.services, manager)
        plan.older_entries = {entry["name"]: entry for entry in entries_without_wait(plan, manager)}
