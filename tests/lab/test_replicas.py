"""fleet_replicas on lab hosts, behind a gateway and under steady streams. The tests go on from each other."""

import json
from contextlib import contextmanager

import pytest

from tests.lab.gateway import Client, steady_streams
from tests.lab.hosts import lab
from tests.lab.llama import LlamaFleet, give_llamacpp, replica
from tests.support import having

pytestmark = pytest.mark.lab

KEY = "sk-replicas-4711"
GATEWAY = {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"search": {"env": "KEY"}}}


class Site(LlamaFleet):
    def want(self, count, **data):
        entries = {name: self.entry(name, [replica(fleet_replicas=count)], **data.get(name, {})) for name in "ab"}
        self.workspace.write({"edge": self.entry("edge", [GATEWAY])} | entries)

    def processes(self):
        """Their pids, by "HOST:SERVICE"."""
        script = "for pid in $(pgrep -x llama-server); do echo $(basename $(readlink /proc/$pid/cwd)) $pid; done"
        rows = ((name, *line.split()) for name in "ab" for line in self.hosts[name].sh(script).splitlines())
        return {f"{name}:{service}": pid for name, service, pid in rows}

    def routed(self):
        found = json.loads(self.hosts["edge"].sh("curl -s http://127.0.0.1:8404/replicas"))
        return {f"{one['host']}:{one['name']}" for one in found if one["state"] == "up"}

    @contextmanager
    def losing_nothing(self):
        with steady_streams(Client(f"http://{self.hosts['edge'].address}:8000", KEY)) as streams:
            yield
        assert streams.lost == []


@pytest.fixture(scope="module")
def site(tmp_path_factory, store):
    with lab(3) as hosts:
        give_llamacpp(store, *hosts[1:])
        site = Site(
            dict(zip(("edge", "a", "b"), hosts, strict=True)), tmp_path_factory.mktemp("site"), store, {"KEY": KEY}
        )
        site.want(1)
        site.gather()
        site.output = site.deploy()
        yield site


def test_one_host_gets_the_replica_and_the_other_is_healthy_without(site):
    assert site.processes().keys() == site.routed() == {"a:chat"}
    assert f"The URL for OpenAI clients: http://{site.hosts['edge'].address}:8000/v1" in site.output
    site.assert_healthy()
    plan = json.loads(site.invoke("plan", "--limit", "b", "--format", "json").stdout)["hosts"]["b"]
    assert (plan["changes"], plan["stacks"], plan["replicas"][0]["here"]) == ([], [], [])


def test_a_silent_host_keeps_its_replica(site):
    before = site.processes()
    site.want(1, a={"ssh_port": 1})
    site.deploy(status=1)
    assert (site.processes(), site.routed()) == (before, {"a:chat"})


def test_the_only_replica_moves_for_maintenance_and_no_request_is_lost(site):
    site.want(1, a={"maintenance": True})
    with site.losing_nothing():
        assert "--limit a,b" in site.deploy("--limit", "a", status=1)
        site.deploy()
    assert site.processes().keys() == site.routed() == {"b:chat"}


def test_more_replicas_spread_first_and_leave_the_running_one_alone(site):
    before = site.processes()
    site.want(3)
    with site.losing_nothing():
        site.deploy()
        assert site.processes().keys() == site.routed() == {"a:chat", "a:chat-2", "b:chat"}
        assert before.items() < site.processes().items()
        assert having("fail", site.validate()) == set()
        assert site.invoke("logs", "--service", "chat", "--limit", "a").text.count("==> a: chat") == 2
        site.want(2)
        site.deploy()
    assert site.processes().keys() == site.routed() == {"a:chat", "b:chat"}


def test_a_host_that_is_removed_is_drained_and_forgotten(site):
    with site.losing_nothing():
        assert "draining chat" in site.pyinfra("remove", "-y", "--limit", "a").text
    assert "a" not in {
        one["host"] for one in json.loads(site.hosts["edge"].sh("curl -s http://127.0.0.1:8404/replicas"))
    }
