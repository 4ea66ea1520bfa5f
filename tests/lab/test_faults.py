"""Each planted fault must be named, on its host and no other."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.lab.fleet import MODEL, ONE_THREAD, SMOLLM
from tests.lab.operator import BUILD_SECONDS
from tests.support import eventually, having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

SITE = "/opt/gpufleet/current/stack/lib/python3.11/site-packages"
KILL_W1 = "systemctl kill --signal=KILL gpufleet-w1"


def test_the_controller_stopped(fleet):
    fleet.ctl.sh("systemctl stop gpufleet-fastchat-controller")
    try:
        assert "fastchat-controller is stopped" in fleet.the_failure("ctl", "service.running")["message"]
        # Narrowed to a worker, or to other checks, the validation still fails and says why.
        assert "is stopped" in fleet.the_failure("one", "fastchat.controller", "--limit", "one")["message"]
        fleet.the_failure("ctl", "service.running", "--only", "fastchat")

        fleet.one.sh("systemctl restart gpufleet-w1")
        eventually(lambda: "waiting for the controller" in fleet.one.sh("journalctl -u gpufleet-w1 -n 1"))
        fleet.the_failure("ctl", "service.running")
        assert "Loading the model" not in fleet.one.sh("journalctl -u gpufleet-w1 -n 3")
    finally:
        fleet.pyinfra("serve", "-y")
    fleet.assert_healthy()


def test_the_controllers_port_blocked_from_one_worker(fleet):
    with fleet.ctl.dropping(f"ip saddr {fleet.one.address} tcp dport 21001"):
        finding = fleet.the_failure("one", "fastchat.controller")
    assert f"{fleet.ctl.address}:21001" in finding["message"]


def test_a_workers_port_blocked_from_the_controller(fleet):
    with fleet.two.dropping(f"ip saddr {fleet.ctl.address} tcp dport 21002"):
        finding = fleet.the_failure("two", "fastchat.worker-address")
        fleet.the_failure("two", "fastchat.worker-address", "--limit", "two")
    assert "ctl cannot reach w2" in finding["message"]


def test_a_silent_hosts_worker_is_passed_over_until_it_answers_again(fleet):
    def is_listed():
        return "w2" in [model.id for model in fleet.client().models.list()]

    stream = fleet.chat("w2", "Write a very long story about a dragon.", max_tokens=4000)
    with fleet.two.dropping(f"ip saddr {fleet.ctl.address}"):
        assert all("3" in fleet.continuation() for _ in range(4))
        eventually(lambda: not is_listed(), 30)
        with pytest.raises(openai.APIError, match="connection to the model's worker broke"):
            list(stream)
    eventually(is_listed, 30)


def test_a_worker_killed_in_a_clients_stream(fleet):
    stream = iter(fleet.chat("w1", "Write a very long story about a dragon.", max_tokens=1000))
    assert any(next(stream).choices[0].delta.content for _ in range(3))
    fleet.one.sh(KILL_W1)
    try:
        with pytest.raises(openai.APIError, match="connection to the model's worker broke"):
            list(stream)
        assert "9/KILL" in fleet.the_failure("one", "service.running")["message"]
        # systemd brings it back, and the death is still mentioned.
        eventually(lambda: fleet.one.sh("ss -Hltn sport 21002"))
        findings = fleet.validate()
        assert (having("fail", findings), having("warn", findings)) == (set(), {("one", "service.running")})
    finally:
        fleet.restart("w1")


@pytest.mark.slow
def test_a_worker_killed_in_the_validations_own_stream(fleet):
    watch = f"grep -qm1 worker_generate_stream <(timeout 100 journalctl -u gpufleet-w1 -n 0 -f) && {KILL_W1}"
    # A long prompt keeps the worker busy from the stream's start until the signal arrives.
    try:
        with fleet.edited(deploy_afterwards=False) as inventory, ThreadPoolExecutor() as pool:
            inventory["one"]["fastchat_workers"][0]["sample"] = {"prompt": "one two three " * 1500}
            fleet.workspace.write(inventory)
            pool.submit(fleet.one.sh, watch)
            finding = fleet.the_failure("one", "fastchat.generate", "--limit", "one")
    finally:
        fleet.restart("w1")
    assert "does not finish a stream" in finding["message"]


@pytest.mark.slow
def test_a_model_that_answers_with_garbage(fleet):
    good = f"/opt/gpufleet/models/HuggingFaceTB--{MODEL}/{SMOLLM['revision']}/{MODEL}"
    bad = f"/srv/{MODEL}"
    # The header stays, so the file is whole. Every weight becomes NaN.
    spoil = f"""
data = open("{good}/model.safetensors", "rb").read()
start = 8 + int.from_bytes(data[:8], "little")
open("{bad}/model.safetensors", "wb").write(data[:start] + b"\\xff" * (len(data) - start))
"""
    fleet.one.sh(f"cp -r {good} {bad} && python3 -", input=spoil)
    with fleet.edited() as inventory:
        inventory["one"]["fastchat_workers"] = [{"name": "w1", "model": bad, "env": ONE_THREAD}]
        fleet.workspace.write(inventory | {"one": inventory["one"] | {"ignore_checks": ["fastchat.generate"]}})
        fleet.pyinfra("serve", "-y", "--limit", "one")
        fleet.workspace.write(inventory)
        assert "garbage" in fleet.the_failure("one", "fastchat.generate")["message"]


def test_a_stranger_registered_as_a_worker(fleet):
    stranger = f"http://{fleet.two.address}:21099"
    status = {"model_names": [MODEL], "speed": 1, "queue_length": 0}
    body = json.dumps({"worker_name": stranger, "check_heart_beat": False, "worker_status": status})
    fleet.two.sh(f"curl -sf http://{fleet.ctl.address}:21001/register_worker -d @-", input=body)
    try:
        assert stranger in fleet.the_failure("ctl", "fastchat.registry")["message"]
    finally:
        fleet.restart("fastchat-controller")
    fleet.assert_healthy()


@contextmanager
def drop_in(fleet, host, service, text):
    folder = f"/etc/systemd/system/gpufleet-{service}.service.d"
    host.write(f"{folder}/site.conf", f"[Service]\n{text}\n")
    host.sh(f"systemctl daemon-reload && systemctl restart gpufleet-{service}")
    try:
        yield
    finally:
        host.sh(f"rm -r {folder}")
        fleet.restart(service)


def test_a_proxy_in_a_services_environment(fleet):
    with drop_in(fleet, fleet.one, "w1", "Environment=http_proxy=http://ada:hunter2@127.0.0.1:9 no_proxy=localhost"):
        finding = fleet.the_failure("one", "host.proxy")
    assert "http_proxy=http://***@127.0.0.1:9" in finding["message"]
    assert "site.conf" in finding["fix"]


def test_a_package_changed_by_hand_is_named_and_repaired(fleet):
    # sed replaces the file, so the hosts that share it by hard link keep theirs. The size stays the same.
    fleet.ctl.sh(f"sed -i 's/import/IMPORT/' {SITE}/shortuuid/main.py")
    info = "leftpad-1.0.dist-info"
    fleet.ctl.write(f"{SITE}/{info}/METADATA", "Name: leftpad\nVersion: 1.0\n")
    fleet.ctl.write(f"{SITE}/{info}/RECORD", f"{info}/METADATA,,\n{info}/RECORD,,\n")
    fleet.ctl.write(f"{SITE}/by_hand.pth", "")
    before = fleet.pids()
    message = fleet.the_failure("ctl", "stack.packages")["message"]
    assert "shortuuid/main.py" in message
    assert "leftpad 1.0 is installed, but not in the lock" in message
    assert "would restore the stack cu130: leftpad" in fleet.invoke("repair", "--limit", "ctl", status=1).stdout
    assert not fleet.restarted_since(before)
    assert "restoring leftpad, shortuuid" in fleet.invoke("repair", "--yes", "--limit", "ctl").text
    assert fleet.restarted_since(before) == {"fastchat-controller", "fastchat-api", "fastchat-web"}
    fleet.assert_healthy()


def test_torchserve_healthy_with_no_working_model(fleet):
    fleet.two.sh("touch /run/break-echo && systemctl restart gpufleet-echo")
    try:

        def ping():
            key = fleet.invoke("key", "--service", "echo", status=None).stdout
            return fleet.two.sh("curl -s -H @- 127.0.0.1:8083/ping", input=f"Authorization: Bearer {key}", status=None)

        eventually(lambda: '"Healthy"' in ping())
        assert "echo has 0 of 2 workers READY" in fleet.the_failure("two", "torchserve.workers")["message"]
        output = fleet.pyinfra("serve", "-y", "--limit", "two", status=1).text
        assert "echo keeps losing its workers" in output
        assert "Its first error: RuntimeError: the echo model is broken on purpose" in output
        log = fleet.invoke("logs", "--service", "echo", "--lines", "2000").stdout
        assert "POST /predictions/echo" in log
        assert "GET /ping" not in log
    finally:
        fleet.two.sh("rm /run/break-echo")
        fleet.restart("echo")


def test_an_expired_torchserve_token_is_renewed(fleet):
    with fleet.edited() as inventory:
        inventory["two"]["torchserve"][1]["properties"] = {"token_expiration_min": 0.1}
        fleet.workspace.write(inventory)
        fleet.pyinfra("serve", "-y", "--limit", "two")
        time.sleep(7)
        findings = fleet.validate()
    assert not having("fail", findings) | having("unknown", findings)
    assert having("warn", findings) == {("two", "torchserve.token")}
    assert any(finding["message"] == "echo: echo answers its sample" for finding in findings)


def test_a_cut_archive_is_named_and_a_deploy_restores_it(fleet):
    fleet.two.sh("truncate -s 100 /opt/gpufleet/archives/echo-*.mar && systemctl restart gpufleet-echo")
    assert "cut short" in fleet.the_failure("two", "model.files")["message"]
    fleet.invoke("deploy", "--limit", "two")


def test_an_edited_config_is_named_and_repaired(fleet):
    fleet.two.sh("echo job_queue_size=1 >> /opt/gpufleet/current/services/echo/config.properties")
    assert "config.properties was edited" in fleet.the_failure("two", "service.config")["message"]
    fleet.invoke("repair", "--yes", "--limit", "two")


def test_a_frozen_and_a_dead_host_are_one_finding_each(fleet):
    with socket.create_server(("127.0.0.1", 0)) as mute, fleet.edited(deploy_afterwards=False) as inventory:
        inventory["mute"] = {"ssh_hostname": "127.0.0.1", "ssh_port": mute.getsockname()[1]}
        inventory["closed"] = fleet.two.ssh_data() | {"ssh_port": 2222}
        fleet.workspace.write(inventory)
        # Logging in still works, and then the command never returns.
        fleet.one.write("/home/ops/.bashrc", "sleep 60")
        try:
            findings = fleet.validate("--timeout", "12")
        finally:
            fleet.one.sh("rm /home/ops/.bashrc")
    faults = [(finding["host"], finding["check"]) for finding in findings if finding["status"] not in ("pass", "skip")]
    assert sorted(faults) == [(host, "host.reachable") for host in ("closed", "mute", "one")]
    assert {("two", "fastchat.generate"), ("two", "torchserve.predict")} <= having("pass", findings)


def test_a_lock_in_a_users_cache_is_judged_by_who_holds_it(fleet):
    lock = "/home/ops/.cache/torch_extensions/py310_cu121/ragged_ops/lock"
    only = ("--limit", "one", "--only", "extensions.locks")
    fleet.one.write(lock, "")
    holder = fleet.one.sh(f"sleep 300 <{lock} >/dev/null 2>&1 & echo $!")
    try:
        assert f"pass: {lock} is held by a running build, sleep (pid {holder}" in fleet.outcomes(*only)["one", only[-1]]
        fleet.one.sh(f"kill {holder}")
        assert lock in fleet.the_failure("one", "extensions.locks", *only)["message"]
        with fleet.edited(deploy_afterwards=False):
            fleet.workspace.write({"one": fleet.one.ssh_data() | {"managed": False, "device": "cpu"}})
            fleet.the_failure("one", "extensions.locks")
            fleet.workspace.write({"one": fleet.one.ssh_data("ops") | {"managed": False, "device": "cpu"}})
            assert fleet.outcomes(*only)["one", only[-1]].startswith(f"unknown: nothing that ops can see holds {lock}")
            assert "No fix is safe to apply" in fleet.invoke("repair", "--yes").stdout
            fleet.workspace.write({"one": fleet.one.ssh_data() | {"managed": False, "device": "cpu"}})
            fleet.invoke("repair", "--yes")
            fleet.one.sh(f"test ! -e {lock}")
    finally:
        fleet.one.sh("rm -r /home/ops/.cache")


def test_a_wedged_worker_is_restarted_by_repair(fleet):
    before = fleet.pids()
    # It keeps its port and takes calls, and answers none.
    fleet.one.sh(f"kill -STOP {before['w1']}")
    with fleet.edited(deploy_afterwards=False) as inventory:
        inventory["one"]["fastchat_workers"][0]["sample"] = {"timeout": 10}
        fleet.workspace.write(inventory)
        assert "will restart w1" in fleet.invoke("repair", "--yes", "--limit", "one").stdout
    assert fleet.restarted_since(before) == {"w1"}


def test_a_failure_is_followed_by_what_the_log_shows(fleet):
    fault = "raise RuntimeError('CUDA error: invalid device ordinal')"
    handler = f"import os\ndef handle(requests, context):\n    if os.path.exists('/run/ordinal'): {fault}\n"
    (fleet.workspace.path / "models/ordinal.py").write_text(handler)
    with fleet.edited() as inventory:
        inventory["two"]["torchserve"][1]["models"] = {"m": {"handler": "models/ordinal.py"}}
        fleet.workspace.write(inventory)
        fleet.two.sh("touch /run/ordinal")
        output = fleet.pyinfra("serve", "-y", "--limit", "two", status=1).text
        assert ("the log of echo shows gpu.ids" in output, "It is rolled back" in output) == (True, True)
        fleet.two.sh("rm /run/ordinal")
        fleet.pyinfra("serve", "-y", "--limit", "two")
        fleet.two.sh("touch /run/ordinal")
        fleet.invoke("restart", "--service", "echo", status=1)
        assert "its log shows gpu.ids" in fleet.the_failure("two", "torchserve.workers")["message"]
        report = fleet.workspace.json("diagnose", "--host", "two", status=1)
        assert [(cause["source"], cause["check"]) for cause in report["causes"]] == [("echo on two", "gpu.ids")]
        assert list(report["unread"]) == ["the kernel on two"]
        fleet.workspace.write(inventory | {"two": inventory["two"] | {"managed": False, "device": "cpu"}})
        assert "echo on two, line" in fleet.invoke("diagnose", "--host", "two", status=1).stdout


@pytest.mark.slow
def test_ops_that_do_not_load_are_rebuilt_by_repair(fleet):
    # The stack's own checksums stay right, as they would if the wheel had been built badly.
    spoil = f"""
import json, pathlib
(op,) = pathlib.Path("{SITE}/deepspeed/ops/adam").glob("cpu_adam_op*.so")
op.unlink()
op.write_text("no library")
path = pathlib.Path("/opt/gpufleet/current/stack/stack.json")
record = json.loads(path.read_text())
record["packages"]["deepspeed"]["overwritten"].append(str(op.relative_to("{SITE}")))
path.unlink()
path.write_text(json.dumps(record))
"""
    fleet.ctl.sh("python3 -", input=spoil)
    output = fleet.invoke("repair", "--deep", "--yes", "--limit", "ctl", timeout=BUILD_SECONDS).text
    assert "will rebuild the ops" in output
    assert "building deepspeed with cpu_adam" in output
    fleet.assert_healthy()
