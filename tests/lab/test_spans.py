"""One vLLM replica over two lab hosts, behind their firewalls and a gateway. The tests go on from each other."""

import json
import socket

import pytest
from openai import OpenAI

from tests.lab import vllm
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import eventually, having

pytestmark = pytest.mark.lab

KEY = "a-key-for-two-hosts"
GATEWAY = {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"search": {"env": "KEY"}}}
START_SECONDS = 900
UNIT = "gpufleet-chat"


class Pair(Operator):
    def __init__(self, hosts, folder, bundle):
        super().__init__(folder, {"KEY": KEY, "OWN": "the-replicas-own"})
        self.hosts, self.bundle = dict(zip(("head", "follower"), hosts, strict=True)), bundle
        self.head, self.follower = hosts
        self.client = OpenAI(
            base_url=f"http://{self.follower.address}:8000/v1", api_key=KEY, max_retries=0, timeout=300
        )

    def want(self, note="one", **changes):
        entry = vllm.CHAT | {"span_hosts": 2, "api_key": {"env": "OWN"}}
        entry |= {"env": vllm.ON_CPU | {"NOTE": note}, "args": [*vllm.SMALL, "--max-model-len", "512"]} | changes
        data = {"device": "cpu", "bundle": str(self.bundle), "peer_firewall": True, "serve": [entry]}
        hosts = {name: host.ssh_data() | data for name, host in self.hosts.items()}
        hosts["follower"]["serve"] = [entry, GATEWAY]
        self.workspace.write(hosts)

    def deploy(self, *arguments, **options):
        return self.pyinfra("serve", "-y", *arguments, timeout=3 * START_SECONDS, **options).text

    def workers(self):
        return [host.sh("pgrep -u gpufleet -f '^VLLM::Worker'", status=None) for host in self.hosts.values()]

    def notes(self):
        script = f"systemctl show -p Environment {UNIT} | grep -o 'NOTE=[a-z]*'"
        return [host.sh(script).removeprefix("NOTE=") for host in self.hosts.values()]

    def listens(self):
        """As the gateway sees it."""
        (replica,) = json.loads(self.follower.sh("curl -s http://127.0.0.1:8404/replicas"))
        return replica["state"] == "up"

    def answer(self):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        found = self.client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        return found.choices[0].message.content

    def stream(self):
        """One that is under way."""
        prompt = {"model": "chat", "prompt": "1, 2, 3,", "max_tokens": 100, "extra_body": {"ignore_eos": True}}
        chunks = iter(self.client.completions.create(**prompt, stream=True))
        next(chunks)
        return chunks


@pytest.fixture(scope="module")
def span(store, tmp_path_factory):
    with lab(2) as hosts:
        vllm.prepare(store, *hosts)
        pair = Pair(hosts, tmp_path_factory.mktemp("span"), store.bundle)
        pair.want()
        pair.gather()
        pair.deploy()
        yield pair


def test_two_hosts_answer_as_one(span):
    assert "Paris" in span.answer()
    assert all(span.workers())
    assert ("head", "vllm.generate") in having("pass", span.assert_healthy())
    assert span.invoke("plan").text.count("no changes") == 2


def test_their_ranks_ports_are_open_to_each_other_alone(span):
    for host, other in ((span.head, span.follower), (span.follower, span.head)):
        listening = [row.split()[3].rpartition(":") for row in host.sh("ss -ltnH").splitlines()]
        ports = {int(port) for address, _, port in listening if not address.startswith("127.")} - {22}
        ports -= {8100 if host is span.head else 8000}  # these need a key
        assert max(ports) >= 32768
        for port in ports:
            with pytest.raises((ConnectionRefusedError, TimeoutError)):
                socket.create_connection((host.address, port), 0.3).close()
        # Not a rank's own, which takes a stray connection for a failed peer.
        other.sh(f"curl -sf -m 5 http://{host.address}:{29600 if host is span.head else 8100}/gpufleet/state")
    with span.head.running("python3 -m http.server 40000"):  # another user's
        eventually(lambda: socket.socket().connect_ex((span.head.address, 40000)) == 0, 30)


def test_a_change_of_one_host_alone_is_refused(span):
    before = span.workers()
    span.want("two")
    assert "--limit head,follower" in span.deploy("--limit", "follower", status=1)
    span.want()
    assert span.workers() == before


def test_when_the_follower_is_killed_the_head_goes_down_too_and_both_come_back(span):
    before = span.workers()
    span.follower.sh(f"kill -9 {before[1]}")
    eventually(lambda: not span.listens(), 60)
    eventually(span.listens, START_SECONDS)
    assert "Paris" in span.answer()
    assert not set(span.workers()) & {*before, ""}
    assert "the engine on follower exited" in span.invoke("logs", "--limit", "head", "--lines", "2000").text


@pytest.mark.slow
def test_a_restart_of_the_follower_takes_the_head_along_and_cuts_no_stream(span):
    before, chunks = span.workers(), span.stream()
    span.invoke("restart", "--limit", "follower", "--service", "chat", timeout=START_SECONDS)
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert not set(span.workers()) & {*before, ""}


@pytest.mark.slow
def test_a_release_that_the_head_rejects_is_taken_back_on_both(span):
    span.want("bad", sample=vllm.CHAT["sample"] | {"expect": "never this"})
    assert span.deploy(status=1).count("It is rolled back") == 2
    assert (span.notes(), "Paris" in span.answer()) == (["one", "one"], True)


@pytest.mark.slow
def test_a_change_and_its_rollback_move_both(span):
    span.want("two")
    span.deploy()
    assert span.notes() == ["two", "two"]
    span.invoke("rollback", "--limit", "head", timeout=START_SECONDS)
    span.want()
    assert (span.notes(), "Paris" in span.answer()) == (["one", "one"], True)


def test_without_the_follower_the_head_leaves_no_process_and_the_follower_is_blamed(span):
    span.follower.sh(f"systemctl stop {UNIT}")
    eventually(lambda: span.workers() == ["", ""], 60)
    assert having("fail", span.validate()) == {("follower", "service.running")}
    eventually(lambda: span.head.sh("find /dev/shm -user gpufleet") == "", 60)
