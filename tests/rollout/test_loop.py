"""The rollout's loop, over hosts that only record what they are asked."""

from contextlib import suppress
from types import SimpleNamespace

import gevent
import pytest

from gpufleet.agent.core.common import HostError
from gpufleet.plan.batches import Schedule
from gpufleet.plan.changes import Changes
from gpufleet.plan.health_record import health_of
from gpufleet.rollout import maintenance, moves, readiness
from gpufleet.rollout.loop import Rollout
from gpufleet.services.fastchat import Worker
from gpufleet.transport import leases
from tests.plan.test_batches import fleet


class Hosts:
    """A controller and five workers of one model. An event is "HOST WHAT", and those in `failing` fail."""

    def __init__(self, monkeypatch, models="aaaaa", **data):
        self.fake, self.events, self.failing = fleet(models, **data), [], set()
        self.plan = self.fake.plan()
        self.remotes = {name: self._remote(name) for name in self.plan}
        monkeypatch.setattr(leases, "hold", lambda remote, snapshot: self._happen(f"{remote.name} lease"))

    def _happen(self, event):
        self.events.append(event)
        if event in self.failing:
            raise HostError(f"{event} is broken")

    def _remote(self, name):
        def call(function, deadline):
            def trials(wanted):
                (trial,) = wanted.values()
                with suppress(HostError):
                    self._happen(f"{name} {trial['action']}")
                    return {"only": {"error": None}}
                return {"only": {"error": "no"}}

            return trials

        def run(function, deadline):
            def step(*arguments):
                self._happen(f"{name} {function.__name__}")
                gevent.sleep(0)
                self.events.append(f"{name} done")

            return step

        return SimpleNamespace(name=name, call=call, run=run, log=lambda line: self.events.append(f"log {line}"))

    def move(self, kind, name):
        plan = self.plan[name]
        if kind == "restart":
            return moves.Restart(self.remotes[name], plan, [one.name for one in plan.services])
        if kind == "go_back":
            return moves.Rollback(self.remotes[name], plan)
        changes = Changes.of(plan, self.fake.workspace)
        changes.starts = {one.name: ["it has changed"] for one in plan.services}
        plan.snapshot.history.good = "before"
        deploy = SimpleNamespace(remotes=self.remotes, plan=self.plan, began="now", changes=lambda name: changes)
        deploy.secrets_for = lambda name: {}
        deploy.release_for = lambda name: plan.release
        return moves.Switch(deploy, name)

    def roll(self, kind="restart", names=None, **options):
        names = names or list(self.plan)
        rollout = Rollout(Schedule(self.plan, names, **options), self.remotes, lambda line: None)
        rollout.run({name: self.move(kind, name) for name in names})
        return {name: failure.message for name, failure in rollout.failures.items()}

    def order(self):
        words = [event.split() for event in self.events if not event.endswith("lease")]
        return "".join(")" if what == "done" else f"{name}(" for name, what in words)


@pytest.fixture
def hosts(monkeypatch):
    return lambda *models, **data: Hosts(monkeypatch, *models, **data)


@pytest.fixture
def behind_a_router(monkeypatch):
    """Workers whose traffic is switched at ctl."""

    def at_ctl(action):
        return SimpleNamespace(on="ctl", timeout=1, to_json=lambda: {"action": action})

    own = Worker.readiness_probes
    monkeypatch.setattr(Worker, "deregister_actions", lambda self, planned: [at_ctl("out")])
    monkeypatch.setattr(Worker, "drain_action", lambda self, planned: at_ctl("drain"))
    monkeypatch.setattr(Worker, "readiness_probes", lambda self, planned: [*own(self, planned), at_ctl("verify")])
    monkeypatch.setattr(Worker, "register_actions", lambda self, planned: [at_ctl("back")])
    clock = iter(range(0, 10**6, 400))
    monkeypatch.setattr(readiness, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda seconds: None))


def test_leases_come_first_then_the_controller_the_canary_and_the_batches(hosts):
    fleet = hosts(rollout_batch=2)
    assert fleet.roll() == {}
    assert [event.split()[1] for event in fleet.events[:7]] == ["lease"] * 6 + ["restart"]
    assert fleet.order() == "ctl()w0()w1(w2())w3(w4())"


def test_a_failed_canary_stops_the_rest(hosts):
    fleet = hosts()
    fleet.failing = {"w0 restart"}
    failures = fleet.roll()
    assert (fleet.order(), failures.pop("w0")) == ("ctl()w0(", "w0 restart is broken")
    assert failures == {f"w{number}": "the host was not switched: the canary, w0, failed" for number in (1, 2, 3, 4)}


def test_a_failure_within_the_budget_does_not(hosts):
    fleet = hosts(rollout_failures=1)
    fleet.failing = {"w1 restart"}
    assert (list(fleet.roll()), fleet.order().count("(")) == (["w1"], 6)


@pytest.mark.parametrize("budget", [0, 1])
def test_a_failure_beyond_the_budget_does(hosts, budget):
    fleet = hosts(rollout_failures=budget)
    fleet.failing = {"w1 restart", "w2 restart"}
    assert (sorted(fleet.roll()), fleet.order().count("(")) == (["w1", "w2", "w3", "w4"], 3 + budget)


def test_a_host_that_another_deploy_holds_is_not_touched_and_counts_as_failed(hosts):
    fleet = hosts()
    fleet.failing = {"w3 lease"}
    assert (list(fleet.roll()), fleet.order()) == (["w3", "w4"], "ctl()w0()w1()w2()")


def test_repairs_go_on_after_a_failure_but_not_without_their_controller(hosts):
    fleet = hosts()
    fleet.failing = {"w0 restart", "w2 restart"}
    assert list(fleet.roll(one_change=False)) == ["w0", "w2"]
    fleet.failing = {"ctl restart"}
    assert len(fleet.roll(one_change=False)) == 6


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("switch", ["w0 fastchat.controller", "w0 own_code.rehearse"], ["ctl verify"]),
        ("restart", [], ["ctl verify"]),
        ("go_back", [], []),
    ],
)
def test_every_move_leaves_the_traffic_and_returns_on_the_host_that_is_named(
    hosts, behind_a_router, kind, before, after
):
    fleet = hosts()
    assert fleet.roll(kind, ["w0"]) == {}
    assert fleet.events == ["w0 lease", *before, "ctl out", "ctl drain", f"w0 {kind}", "w0 done", *after, "ctl back"]


def test_a_host_stores_only_its_own_trials(hosts, behind_a_router):
    (health,) = health_of(hosts().plan["w0"].services).values()
    assert ([one["action"] for one in health["ready"].values()], health["drain"]) == (["fastchat_gates.worker"], None)


def test_a_release_that_another_host_cannot_use_is_rolled_back_and_then_put_back(hosts, behind_a_router):
    fleet = hosts()
    fleet.failing = {"ctl verify"}
    assert "does not answer ctl after 600 s" in fleet.roll("switch", ["w0", "w1"])["w0"]
    assert fleet.events[-3:] == ["w0 go_back", "w0 done", "ctl back"]
    assert (fleet.events.count("ctl verify"), "w1 switch" in fleet.events) == (2, False)


def test_a_failed_switch_is_put_back_too_and_is_the_failure_that_is_reported(hosts, behind_a_router):
    fleet = hosts()
    fleet.failing = {"w0 switch", "ctl back"}
    assert (fleet.roll("switch", ["w0"]), fleet.events[-1]) == ({"w0": "w0 switch is broken"}, "ctl back")


def test_a_router_that_is_down_stops_no_switch_but_the_host_does_not_count_as_good(hosts, behind_a_router):
    fleet = hosts()
    fleet.failing = {"ctl out", "ctl drain", "ctl back"}
    assert fleet.roll("restart", ["w0"]) == {"w0": "a is not put back into traffic at ctl: no"}
    assert {"log a is not taken out of traffic at ctl: no", "log a is not drained at ctl: no"} < set(fleet.events)


def test_a_failed_preflight_touches_nothing(hosts, behind_a_router):
    fleet = hosts()
    fleet.failing = {"w0 fastchat.controller"}
    assert "which does not answer" in fleet.roll("switch", ["w0"])["w0"]
    assert set(fleet.events) == {"w0 lease", "w0 fastchat.controller"}


def test_the_last_of_a_pool_stays_in_traffic_unless_its_host_leaves(hosts, behind_a_router):
    fleet = hosts("a")
    fleet.roll("restart", ["w0"])
    assert "ctl out" not in fleet.events
    maintenance.withdraw(fleet.remotes, "w0", fleet.plan["w0"].snapshot, fleet.plan["w0"].services)
    assert fleet.events[-4:] == ["ctl out", "ctl drain", "w0 withdraw", "w0 done"]
