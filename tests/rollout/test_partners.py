"""The loop over the hosts of one replica, and over a replica that moves. The hosts only record what they are asked."""

from types import SimpleNamespace

import gevent
import pytest

from gpufleet.agent.core.common import HostError
from gpufleet.plan.batches import Schedule
from gpufleet.plan.spans import with_partners
from gpufleet.rollout import partners
from gpufleet.rollout.gateways import Gateways
from gpufleet.rollout.loop import Rollout
from gpufleet.rollout.moves import Switch
from gpufleet.rollout.way_back import pair_up
from gpufleet.services.spans import installed_spans
from tests.fakes import fleet_of
from tests.plan.replicated import Replicated


class Recorded(Switch):
    def __init__(self, fleet, name):
        self.fleet, self.name, self.plan, self.snapshot = fleet, name, fleet.plan[name], fleet.plan[name].snapshot
        self.services = self.plan.services

    running = verified = ()

    def _do(self, what):
        event = f"{self.name} {what}"
        self.fleet.events.append(event)
        gevent.sleep(0)
        if event in self.fleet.failing:
            raise HostError(f"{event} is broken")

    def lease(self):
        pass

    def preflight(self, remotes):
        self._do("preflight")

    def activate(self, covered):
        if f"{self.name} activate" in self.fleet.failing:  # it goes back by itself, and that needs its partners
            self.fleet.given_up.add(self.name)
            with gevent.Timeout(10):
                while not any(event.endswith("undo") for event in self.fleet.events):
                    gevent.sleep(0.01)
        self._do("activate")

    def partner_gave_up(self, remotes, name):
        return name in self.fleet.given_up

    def undo(self, failure, covered):
        self._do("undo")
        return failure


def roll(fake, names, failing=()):
    fleet = SimpleNamespace(plan=fake.plan(), events=[], failing=failing, given_up=set())
    rollout = Rollout(Schedule(fleet.plan, list(names)), {}, lambda line: None)
    rollout.run({name: Recorded(fleet, name) for name in names})
    return fleet.events, {name: failure.message for name, failure in rollout.failures.items()}


@pytest.fixture
def two_spans(monkeypatch):
    monkeypatch.setattr(partners, "POLL_SECONDS", 0.01)
    return Replicated("abcd", span_hosts=2).deploy()


def test_none_is_touched_until_all_have_passed_their_preflight(two_spans):
    events, failures = roll(two_spans, "abcd")
    assert ([sorted(events[start : start + 2]) for start in (0, 2)], failures) == (
        [["a preflight", "b preflight"], ["a activate", "b activate"]],
        {},
    )
    events, failures = roll(two_spans, "abcd", {"b preflight"})
    assert (events, list(failures)) == (["a preflight", "b preflight"], list("abcd"))
    assert failures["a"] == "b, with which it shares a replica, has failed"


@pytest.mark.parametrize(("failed", "other"), ["ab", "ba"])
def test_while_one_goes_back_the_other_is_taken_back_too(two_spans, failed, other):
    events, failures = roll(two_spans, "abcd", {f"{failed} activate"})
    assert events[2:] == [f"{other} activate", f"{other} undo", f"{failed} activate"]
    assert "the canary, a and b, failed" in failures["c"]


def test_a_member_whose_partner_was_refused_is_not_switched(two_spans):
    assert roll(two_spans, "a") == ([], {"a": "the host was not switched: its replica spans b, which was not"})


@pytest.mark.parametrize(("hosts", "failing"), [("a", ()), ("ab", {"b preflight"})])
def test_a_replica_stays_if_its_successor_was_refused_or_fails(hosts, failing):
    fake = Replicated("a", cards=1, fleet_replicas=1).deploy()
    fake.add("b", Replicated("b").drivers["b"])
    fake.entry["gpu_count"] = 2
    events, failures = roll(fake, hosts, failing)
    assert ("a preflight" in events, "was not switched" in failures["a"]) == (False, True)


def spans_of(fake):
    return {name: installed_spans(snapshot) for name, snapshot in fake.snapshots.items()}


def test_a_rollback_pairs_the_hosts_as_they_were_and_leaves_a_span_that_is_the_same():
    fake = Replicated("abcd", span_hosts=2, fleet_replicas=1).deploy()
    before = spans_of(fake)
    assert pair_up(fake.plan(), before) == {"a": {"chat"}, "b": {"chat"}, "c": set(), "d": set()}
    fake.entry.pop("span_hosts")
    plan = fake.deploy().plan()
    assert pair_up(plan, {name: before[name] for name in "ab"}) == {"a": set(), "b": set()}
    assert with_partners(plan, ["a"]) == ["a", "b"]


def test_a_rollback_that_would_tear_a_span_is_refused():
    fake = Replicated("abc", span_hosts=2, fleet_replicas=1).deploy()
    before = spans_of(fake)
    fake.hosts["b"]["maintenance"] = True
    with pytest.raises(HostError, match="chat on a would need b, which does not go back with it"):
        pair_up(fake.deploy().plan(), {"a": before["a"]})


@pytest.mark.parametrize(("head", "calls"), [({"maintenance": True}, [("a", "take_out", ["chat"])]), ({}, [])])
def test_a_head_in_maintenance_leaves_the_gateways_before_its_follower_stops(head, calls):
    fake, made = Replicated("abcd", edge=True, span_hosts=2, fleet_replicas=1).deploy(), []
    fake.hosts["a"] |= head

    def remote(name):
        return SimpleNamespace(
            run=lambda step, deadline: lambda layout, names: made.append((name, step.__name__, names))
        )

    gateways = Gateways(fleet_of(fake.hosts), fake.plan(), {name: remote(name) for name in fake.hosts})
    gateways._examined["a"], gateways._read = fake.snapshots["a"], lambda name: None
    gateways.take_out_heads("b", fake.snapshots["b"], ["chat"])
    assert made == calls
