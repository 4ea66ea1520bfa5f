"""What gateways are told, and when. The agent is real, and its hosts are benches."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import gevent
import pytest

from gpufleet.agent.actions import release, routing
from gpufleet.agent.core import records
from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe import services
from gpufleet.plan.build import make_plan
from gpufleet.rollout import gateways
from tests.agent.bench import bench
from tests.fakes import bare, fleet_of
from tests.services.test_gateway import edge, node


def as_replica(name, definition):
    endpoint = {"models": [name.rstrip("12")], "bind": "0.0.0.0", "port": 2000 + len(definition)}
    return {"endpoint": endpoint | {"health_page": "/health", "secret": "made"}, "made_secrets": ["made"]}


def as_gateway(name, definition):
    reload = {"files": [], "command": ["true"], "secrets": ["keys"], "update": ["true"]}
    return {"reload": reload, "made_secrets": ["own"]}


def on_host(function, *arguments, **options):
    """In a thread, so that the control machine goes on meanwhile."""

    def attempt():
        try:
            return function(*arguments, **options)
        except HostError as failure:
            return failure

    result = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(result, HostError):
        raise result
    return result


class Fleet:
    """The gateways e and f, and the replicas' hosts a and b. No call reaches those that are `silent`."""

    def __init__(self, benches):
        self.benches, self.silent, self.calls, self.said, self.stops = benches, set(), [], [], []
        self.hosts = {"e": edge(), "f": edge(), "a": node(), "b": node()}
        for name, one in benches.items():
            one.further_keys = as_gateway if name in "ef" else as_replica
        benches["a"].manager.on_stop = self._note_stop

    def _note_stop(self):
        self.stops.append((self.benches["a"].manager.events[-1], self.routes("e"), self.routes("f")))

    def _remote(self, name):
        def call(function, deadline):
            def called(*arguments):
                self.calls.append(name)
                if name in self.silent:
                    raise HostError("no answer")
                return on_host(function, arguments[0], *json.loads(json.dumps(arguments[1:])))

            return called

        return SimpleNamespace(call=call, run=call, log=self.said.append)

    def command(self):
        fleet = fleet_of(self.hosts)
        paths = {name: self.benches[name].layout.to_json() for name in self.hosts}
        self.snapshots = {name: bare(number, paths=paths[name]) for number, name in enumerate(self.hosts, 1)}
        return gateways.Gateways(fleet, make_plan(fleet, self.snapshots), {name: self._remote(name) for name in paths})

    def following(self, name, *more):
        return self.command().following(name, self.snapshots[name], *more)

    def switch(self, name, **definitions):
        with self.following(name):
            on_host(self.benches[name].switch, **definitions)

    def table(self, gateway):
        return records.read(self.benches[gateway].layout.secret("gateway", "routes"), records.ROUTES)

    def routes(self, gateway):
        hosts = (self.table(gateway) or {"hosts": {}})["hosts"]
        return sorted(
            f"{host}/{one['name']}:{one['port']}" for host in hosts for one in hosts[host]["replicas"] if one["serving"]
        )


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    with ExitStack() as stack:
        benches = {name: stack.enter_context(bench(tmp_path / name, monkeypatch)) for name in "efab"}
        monkeypatch.setattr(services, "MANAGERS", {"fake": lambda layout: benches[layout.prefix.name].manager})
        fleet = Fleet(benches)
        fleet.switch("e", gateway="1")
        fleet.switch("a", m1="1", m2="1")
        fleet.switch("b", m1="1")
        fleet.switch("f", gateway="1")
        yield fleet


ALL = ["a/m1:2001", "a/m2:2001", "b/m1:2001"]


def test_a_gateway_learns_each_replicas_own_key_whether_it_came_first_or_last(fleet):
    assert fleet.routes("e") == ALL
    assert fleet.table("e") == fleet.table("f")
    (route,) = fleet.table("f")["hosts"]["b"]["replicas"]
    assert (route["address"], route["key"]) == ("192.0.2.4", fleet.benches["b"].layout.secret("m1", "made").read_text())
    assert route["key"] not in json.dumps(fleet.table("f")["hosts"]["a"])
    fleet.switch("b", m1="22")
    assert fleet.table("f")["hosts"]["b"]["replicas"] == [route | {"port": 2002}]


def test_two_replicas_of_one_host_are_out_in_turn(fleet):
    fleet.switch("a", m1="22", m2="22")
    assert fleet.stops == [
        ("stop m2", *[["a/m1:2001", "b/m1:2001"]] * 2),
        ("stop m1", *[["a/m2:2002", "b/m1:2001"]] * 2),
    ]
    assert fleet.routes("e") == ["a/m1:2002", "a/m2:2002", "b/m1:2001"]


def test_a_service_that_leaves_is_out_before_it_stops_and_a_rollback_brings_it_back(fleet):
    fleet.switch("a", m1="1")
    assert fleet.stops == [("stop m2", *[["a/m1:2001", "b/m1:2001"]] * 2)]
    assert fleet.benches["a"].manager.events == ["drain m2", "stop m2"]
    assert len(fleet.table("e")["hosts"]["a"]["replicas"]) == 1
    with fleet.following("a"):
        on_host(release.go_back, fleet.benches["a"].layout, [])
    assert fleet.routes("f") == ALL


def test_a_replica_that_does_not_come_up_never_gets_requests(fleet):
    with pytest.raises(HostError, match="rolled back"):
        fleet.switch("a", m1="1", m2="broken")
    assert [routes for _, routes, _ in fleet.stops] == [["a/m1:2001", "b/m1:2001"]] * 2
    assert fleet.routes("e") == ALL


def test_a_withdrawn_host_stays_out_when_a_gateway_is_deployed(fleet):
    with fleet.following("a"):
        on_host(release.withdraw, fleet.benches["a"].layout)
    fleet.switch("e", gateway="2")
    assert [routes for _, routes, _ in fleet.stops] + [fleet.routes("e")] == [["b/m1:2001"]] * 3


def test_a_replica_that_an_interrupted_command_left_out_comes_back(fleet):
    with pytest.raises(KeyboardInterrupt), fleet.following("b", ["m1"]):
        raise KeyboardInterrupt
    assert fleet.routes("e") == ALL[:2]
    fleet.command().settle("b")
    assert fleet.routes("e") == ALL


def test_a_silent_gateway_is_asked_once_and_catches_up_later(fleet):
    fleet.silent, fleet.calls = {"f"}, []
    fleet.switch("a", m1="22", m2="22")
    assert fleet.calls.count("f") == 1
    assert [line.splitlines()[-1].strip() for line in fleet.said] == ["fix: When it is back: invoke deploy --limit f"]
    fleet.silent = set()
    fleet.command().settle("f")
    assert fleet.table("f") == fleet.table("e")


def test_a_silent_host_keeps_its_routes_and_one_that_left_the_inventory_does_not(fleet):
    fleet.silent = {"a"}
    del fleet.hosts["b"]
    fleet.command().settle("e")
    assert fleet.routes("e") == ALL[:2]
    assert "cannot learn the replicas of a: no answer" in fleet.said[0]


def test_old_news_do_not_undo_a_drain(fleet):
    old = fleet.table("e")["hosts"]
    with fleet.following("b", ["m1"]):
        routing.update(fleet.benches["e"].layout, old, None)
        assert fleet.routes("e") == ALL[:2]


def test_a_silent_host_in_maintenance_is_forgotten_and_so_is_one_that_is_removed(fleet):
    fleet.silent, fleet.hosts["a"]["maintenance"] = {"a"}, True
    fleet.command().settle("e")
    assert (fleet.routes("e"), fleet.said) == (ALL[2:], [])
    fleet.command().forget("b", spared=["f"])
    assert (fleet.table("e")["hosts"], fleet.routes("f")) == ({}, ALL)


@pytest.mark.parametrize(("old", "new"), [("/health", "/'"), ("0.0.0.0", "fe80::1%a")])
def test_a_host_cannot_write_into_a_gateways_configuration(fleet, old, new):
    path = fleet.benches["b"].layout.rotation
    path.write_text(path.read_text().replace(old, f"{new}\\nbackend x").replace('"serial": 1', '"serial": 9'))
    fleet.command().settle("e")
    assert "the record of its replicas is damaged" in fleet.said[0]
    assert "backend x" not in json.dumps(fleet.table("e"))


def test_a_gateways_new_secret_and_its_restart_only_reload_it(fleet):
    host = fleet.benches["e"]
    for value in ("1", "2"):
        host.switch(gateway="1", secrets={"gateway": {"keys": value}})
        assert (host.manager.events, host.layout.secret("gateway", "keys").read_text()) == ([], value)
    release.restart(host.layout, ["gateway"], [])
    assert host.manager.events == []
    host.manager.running.clear()
    release.restart(host.layout, ["gateway"], [])
    assert host.manager.events[-1] == "start gateway"


def test_a_removal_leaves_no_key_and_no_record(fleet):
    for name in "ea":
        release.remove(fleet.benches[name].layout)
        assert not [path for path in fleet.benches[name].files() if path.startswith(("secrets", "state"))]


def test_an_unmanaged_replica_is_routed_as_the_inventory_has_it(fleet, monkeypatch):
    monkeypatch.setenv("THEIRS", "their-key")
    fleet.hosts["b"] = node(port=9000, api_key={"env": "THEIRS"}) | {"managed": False}
    fleet.command().settle("e")
    (route,) = fleet.table("e")["hosts"]["b"]["replicas"]
    assert [route[key] for key in ("models", "address", "port", "key")] == [["smol"], "192.0.2.4", 9000, "their-key"]
