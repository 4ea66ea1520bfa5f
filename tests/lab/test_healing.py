"""Day two on lab hosts: real replicas on simulated GPUs, behind a gateway. The tests go on from each other."""

import json
import signal
from contextlib import contextmanager

import pytest

from tests.lab.gateway import Client, steady_streams
from tests.lab.gpus import DRIVER, MACHINES, on_gpu, simulate
from tests.lab.hosts import lab
from tests.lab.llama import LlamaFleet, give_llamacpp, replica
from tests.support import BIN, ROOT, eventually, http_server, run

pytestmark = pytest.mark.lab

KEY = "sk-healing-4711"
GATEWAY = {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"search": {"env": "KEY"}}}
WELL = MACHINES["h100-sxm-cloud"]
SICK = on_gpu(WELL, 0, "ecc_uncorrected 2")


class Site(LlamaFleet):
    def want(self, **notes):
        env = {"OMP_NUM_THREADS": "1", "LD_PRELOAD": "/opt/llama_on_cpu.so"}
        envs = {name: env | {"NOTE": note, "DB_PASSWORD": f"pw-{note}"} for name, note in notes.items()}
        # No process is on a simulated GPU.
        data = {"device": "cuda", "ignore_checks": ["gpu.ids"]}
        entries = {name: self.entry(name, [replica(stack="on-gpus", env=envs[name])], **data) for name in envs}
        self.workspace.write({"edge": self.entry("edge", [GATEWAY])} | entries)

    def routed(self):
        found = json.loads(self.hosts["edge"].sh("curl -s http://127.0.0.1:8404/replicas"))
        return {one["host"] for one in found if one["state"] == "up"}

    def state(self, name):
        return self.hosts[name].sh("systemctl is-active gpufleet-chat; systemctl is-enabled gpufleet-chat; :").split()

    @contextmanager
    def losing_nothing(self):
        with steady_streams(Client(f"http://{self.hosts['edge'].address}:8000", KEY)) as streams:
            yield
        print(f"{streams.whole} whole streams")
        assert streams.lost == []

    def heal(self, status):
        """One round. Return what it has posted."""
        self.posts.clear()
        self.invoke("watch", "--heal", "--rounds", "1", status=status)
        return [post["text"] for post in self.posts]


@pytest.fixture(scope="module")
def site(tmp_path_factory, store):
    posts = []
    with lab(3) as hosts, http_server(lambda request: posts.append(json.loads(request.body)) or (200, b"ok")) as url:
        env = {"KEY": KEY, "GPUFLEET_WEBHOOK": url}
        site = Site(dict(zip(("edge", "a", "b"), hosts, strict=True)), tmp_path_factory.mktemp("site"), store, env)
        lock = json.loads((ROOT / "stacks/llamacpp-cpu.lock.json").read_text())
        lock |= {"automatic": False, "cuda": "12.6", "least_driver": "525", "architectures": [[9, 0]]}
        (site.workspace.path / "stacks").mkdir()
        (site.workspace.path / "stacks/on-gpus.lock.json").write_text(json.dumps(lock))
        give_llamacpp(store, *hosts[1:])
        for host in hosts[1:]:
            simulate(host, WELL)
            run("cc", "-shared", "-fPIC", "-o", host.opt / "llama_on_cpu.so", DRIVER / "llama_on_cpu.c")
        site.want(a="1", b="1")
        site.gather()
        site.output, site.posts = site.invoke("deploy").text, posts
        yield site


def test_a_deploy_shows_its_progress_and_no_banner(site):
    assert "==> Switch the release\n" in site.output
    assert "starting chat: it is new" in site.output
    assert not [word for word in ("-->", "Grand total", "Connected", "No changes", "gpu.health") if word in site.output]


def test_a_survey_takes_the_hosts_as_ssh_does(site, tmp_path):
    words = ("survey", "-F", site.hosts["a"].folder / "ssh_config", "root@gpu[002-003]", "--format=json")
    hosts = json.loads(run(BIN / "gpufleet", *words, cwd=tmp_path).stdout)["hosts"]
    assert list(hosts) == ["root@gpu002", "root@gpu003"]
    assert [gpu["name"] for gpu in hosts["root@gpu002"]["gpus"]] == ["NVIDIA H100 80GB HBM3"]
    ((server,), _) = (host["servers"] for host in hosts.values())
    assert (server["engine"], server["user"], server["model"][-9:]) == ("llama.cpp", "gpufleet", "smol.gguf")
    assert list(tmp_path.iterdir()) == []


def test_an_ecc_error_is_one_alert_loses_no_request_and_outlasts_a_deploy(site):
    with site.losing_nothing():
        with site.running("invoke", "watch", "--heal", "--interval", "2", until="OK: ") as watch:
            assert site.posts == []
            simulate(site.hosts["a"], SICK)
            eventually(lambda: site.state("a") == ["inactive", "disabled"])
            summaries = (line for line in watch.stdout if "FAILED: " in line)
            assert next(summaries) != next(summaries)  # the second is of a round with the replica out
            watch.send_signal(signal.SIGINT)
            watch.wait(60)
        ((post,), routed) = site.posts, site.routed()
        assert (post["event"], post["check"], post["hosts"], routed) == ("appeared", "gpu.health", ["a"], {"b"})
        assert "GPU 0: 2 uncorrected ECC errors" in post["text"]
        assert "healing on a: taking chat out of traffic" in post["text"]

        site.want(a="2", b="1")
        output = site.deploy("--limit", "a", "--diff")
        assert "chat stays out of traffic: GPU 0: 2 uncorrected ECC errors" in output
        assert "+Environment=NOTE=2" in output and "pw-" not in output
        assert (site.state("a"), site.routed()) == (["inactive", "disabled"], {"b"})


def test_the_last_replica_stays_and_the_first_returns_when_its_gpu_is_well(site):
    with site.losing_nothing():
        simulate(site.hosts["b"], SICK)
        (text,) = site.heal(status=1)
        assert "healing on b: chat stays in traffic: no other replica of its model is known to work" in text
        for name in "ab":
            simulate(site.hosts[name], WELL)
        (text,) = site.heal(status=1)
        assert text.startswith("CLEARED gpu.health on a, b") and "healing on a: putting chat back" in text
        assert (site.state("a"), site.routed()) == (["active", "enabled"], {"a", "b"})
    assert site.heal(status=0) == []


def test_history_tells_who_did_what(site):
    changes = site.workspace.json("history", "--limit", "a")["changes"]
    assert [(one["command"], one["what"].split()[0], one["result"]) for one in changes] == [
        ("deploy", "install", "ok"),
        ("deploy", "switch", "ok"),
        ("heal", "take", "ok"),
        ("deploy", "switch", "ok"),
        ("heal", "put", "ok"),
    ]
    assert changes[2]["details"] == ["GPU 0: 2 uncorrected ECC errors"]
    assert "chat: + Environment=NOTE=2" in changes[3]["details"]
    assert changes[0]["who"].startswith("root@") and "pw-" not in json.dumps(changes)


def test_an_edited_unit_is_restored(site):
    site.hosts["b"].sh("echo '# edited' >>/etc/systemd/system/gpufleet-chat.service")
    (text,) = site.heal(status=1)
    assert "healing on b: restart chat: its systemd file was edited" in text
    assert "edited" not in site.hosts["b"].sh("cat /etc/systemd/system/gpufleet-chat.service")


def test_logs_are_followed_on_all_hosts_through_a_restart(site):
    with site.running("invoke", "logs", "--follow", "--lines", "1", "--service", "chat", until="b chat | ") as logs:
        site.hosts["a"].sh("systemctl kill -s KILL gpufleet-chat")
        lines = [logs.stdout.readline()]
        while "listening on" not in lines[-1] or not lines[-1].startswith("a chat | "):
            lines.append(logs.stdout.readline())
            assert lines[-1]
    assert len([line for line in lines if "status=9/KILL" in line and "Main process" in line]) == 1
    assert not [line for line in lines if "GET /health" in line and " 200" in line]
    assert "chat runs again, but it died" in "".join(site.heal(status=None))


def test_prune_frees_the_downloads_and_a_rollback_needs_none(site):
    files = site.hosts["a"].opt / "gpufleet/cache/files"
    assert "Add --yes" in site.invoke("prune", "--limit", "a").stdout and list(files.iterdir())
    site.invoke("prune", "--limit", "a", "--yes")
    assert list(files.iterdir()) == []
    site.invoke("rollback", "--limit", "a")
    assert "rollback  ok      roll back from release" in site.invoke("history", "--limit", "a", "--lines", "1").stdout
