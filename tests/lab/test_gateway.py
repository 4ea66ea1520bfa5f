"""A gateway before real replicas, under steady streams. The replicas have no api_key and no firewall."""

import copy
import json
import shutil
import socket
import time
from contextlib import contextmanager

import openai
import pytest

from tests.certificates import write_certificate
from tests.lab.gateway import Client, steady_streams
from tests.lab.hosts import lab
from tests.lab.llama import MINILM, LlamaFleet, gguf_file, give_llamacpp, replica
from tests.support import eventually, having

pytestmark = pytest.mark.lab
KEYS = {"SEARCH": "sk-search-4711", "NEXT": "sk-next-0815", "OWN": "own-2342"}


def noted(note, name="chat", **changes):
    entry = replica(name, **changes)
    return entry | {"env": entry["env"] | {"NOTE": note}}


class Site(LlamaFleet):
    """edge has the gateway, and a and b have replicas. `serving` and `data` are the inventory."""

    def __init__(self, hosts, folder, store):
        super().__init__(hosts, folder, store, dict(KEYS))
        self.url, self.trusted = f"https://{hosts['edge'].address}:8000", ""
        self.gateway = {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"search": {"env": "SEARCH"}}}
        self.renew()
        self.serving, self.data = {"edge": [self.gateway], "a": [noted("1")], "b": [noted("1")]}, {}

    def renew(self, **options):
        self.gateway["tls"] = write_certificate(self.workspace.path / "tls", self.hosts["edge"].address, **options)
        self.trusted += (self.workspace.path / "tls/cert.pem").read_text()

    def write(self, **serving):
        self.serving |= serving
        self.workspace.write(
            {name: self.entry(name, serve, **self.data.get(name, {})) for name, serve in self.serving.items()}
        )

    def client(self, key="SEARCH", **options):
        return Client(self.url, KEYS[key], self.trusted, **options)

    def routes(self, host="edge"):
        found = json.loads(self.hosts[host].sh("curl -s http://127.0.0.1:8404/replicas"))
        return {f"{one['name']} on {one['host']}": one["state"] for one in found if one["name"] != "embed"}

    def master(self):
        return self.hosts["edge"].sh("systemctl show -p MainPID --value gpufleet-gateway")

    @contextmanager
    def losing_nothing(self, *clients):
        before = self.master()
        with steady_streams(*clients or [self.client(), self.client()]) as streams:
            yield streams
        print(f"{streams.whole} whole streams")
        assert (streams.lost, self.master()) == ([], before)


@pytest.fixture(scope="module")
def site(tmp_path_factory, store):
    with lab(4) as hosts:
        give_llamacpp(store, *hosts[1:3])
        store.give_python_38(hosts[0], hosts[1])
        site = Site(dict(zip(("edge", "a", "b", "side"), hosts, strict=True)), tmp_path_factory.mktemp("site"), store)
        site.write(b=[noted("1"), replica("embed", model=str(gguf_file(store, MINILM)), model_names=["org/mini"])])
        site.gather()
        site.output = site.invoke("deploy").text
        yield site


BOTH = {"chat on a": "up", "chat on b": "up"}


def test_one_url_serves_every_model_and_no_key_opens_a_replica(site):
    for output in (site.output, site.invoke("status").text):
        assert f"The URL for OpenAI clients: {site.url}/v1\n" in output
    http = openai.DefaultHttpxClient(verify=site.client().connection._context, trust_env=False)
    client = openai.OpenAI(base_url=f"{site.url}/v1", api_key=KEYS["SEARCH"], http_client=http, max_retries=0)
    assert [model.id for model in client.models.list()] == ["org/mini", "smol"]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = client.chat.completions.create(model="smol", messages=question, temperature=0, max_tokens=12, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(client.embeddings.create(model="org/mini", input="a cat").data[0].embedding) == 384
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="gpt-4", messages=question)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    for key in (None, KEYS["SEARCH"]):
        assert Client(f"http://{site.hosts['a'].address}:8180", key).stream("smol").startswith("401")

    made = [site.hosts[name].sh("cat /opt/gpufleet/secrets/chat/replica_key") for name in "ab"]
    shown = site.output + "".join(
        site.hosts[name].sh(
            "ps axeww; journalctl -q; cat /opt/gpufleet/releases/*/*.json /opt/gpufleet/state/host/*.json"
        )
        for name in site.serving
    )
    assert made[0] != made[1]
    assert not [key for key in (*made, KEYS["SEARCH"]) if key in shown]


def test_a_rolling_change_a_rollback_and_a_restart_lose_no_request(site):
    with site.losing_nothing():
        site.write(a=[noted("2", port=8090, api_key={"env": "OWN"})], b=[noted("2", "renamed")])
        assert site.deploy().count("out of the gateways") == 2
        assert site.routes() == {"chat on a": "up", "renamed on b": "up"}
        site.invoke("rollback", "--limit", "a")
        site.write(a=[noted("1")], b=[noted("1")])
        site.deploy("--limit", "b")
        site.invoke("restart")
    assert site.routes() == BOTH


def test_maintenance_new_keys_and_a_new_certificate_lose_no_request(site):
    site.gateway["api_keys"] = {"search": [{"env": "NEXT"}, {"env": "SEARCH"}]}
    site.data["b"] = {"maintenance": True}
    before = site.client()
    site.renew(days=5)
    with site.losing_nothing():
        site.write()
        assert "the certificate of gateway expires on" in site.deploy()
        assert site.routes() == {"chat on a": "up", "chat on b": "out"}
        assert site.client("NEXT").stream("smol") is None
        assert "CERTIFICATE_VERIFY_FAILED" in before.stream("smol")
        assert having("warn", site.validate("--limit", "edge")) == {("edge", "gateway.certificate")}

        write_certificate(site.workspace.path / "other", "other")
        shutil.copy(site.workspace.path / "other/key.pem", site.workspace.path / "tls")
        assert "key.pem is not the key of" in site.deploy("--limit", "edge", status=2)
    site.renew()
    site.data.clear()
    site.write()
    site.deploy()
    assert site.routes() == BOTH


@pytest.mark.slow
def test_two_replicas_on_one_host_take_turns(site):
    site.data["b"] = {"maintenance": True}
    site.write(a=[noted("1"), noted("1", "second")])
    site.deploy()
    with site.losing_nothing():
        site.invoke("restart", "--limit", "a")
        site.data.clear()
        site.write(a=[noted("1")])
        site.deploy()
    assert site.routes() == BOTH


def test_a_killed_replica_loses_only_what_it_had(site):
    with steady_streams(*(site.client() for _ in range(4))) as streams:
        site.hosts["a"].sh("systemctl kill -s KILL gpufleet-chat")
        eventually(lambda: site.routes()["chat on a"] == "down", 10)
        eventually(lambda: site.routes() == BOTH, 60)
    print(f"{len(streams.lost)} streams lost")
    assert len(streams.lost) <= 3, streams.lost
    assert not [fault for fault in streams.lost if fault.startswith("503")]


def test_a_frozen_replica_leaves_is_named_and_comes_back(site):
    site.hosts["b"].sh("systemctl kill -s STOP gpufleet-chat")
    try:
        began = time.monotonic()
        eventually(lambda: site.routes()["chat on b"] == "down", 30)
        print(f"out after {time.monotonic() - began:.0f} s")
        with site.losing_nothing(site.client(timeout=20)):
            pass
        assert having("fail", site.validate("--only", "service,gateway.routes")) == {("b", "service.running")}
    finally:
        site.hosts["b"].sh("systemctl kill -s CONT gpufleet-chat")
    eventually(lambda: site.routes() == BOTH, 15)


def test_a_second_gateway_needs_no_root_no_first_operator_and_not_every_host(site, tmp_path):
    other = copy.deepcopy(site)
    other.workspace.path = shutil.copytree(site.workspace.path, tmp_path / "clone")
    other.data["side"] = site.hosts["side"].ssh_data("ops")
    other.write(side=[{key: value for key, value in site.gateway.items() if key != "tls"}])
    other.gather()
    client = Client(f"http://{site.hosts['side'].address}:8000", KEYS["SEARCH"])
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        silent = {"ssh_hostname": "127.0.0.1", "ssh_port": frozen.getsockname()[1]}
        other.data["b"] = silent
        other.write()
        assert "the gateway cannot learn the replicas of b" in other.deploy("--limit", "side")
        assert other.routes("side") == {"chat on a": "up"}
        assert site.hosts["side"].sh("ps -o user= -C haproxy -C supervisord").split() == ["ops"] * 3

        other.data |= {"b": {}, "edge": silent}
        other.write()
        with steady_streams(client) as streams:
            output = other.deploy("--limit", "b")
    assert (streams.lost, other.routes("side")) == ([], BOTH)
    assert "When it is back: invoke deploy --limit edge" in output
