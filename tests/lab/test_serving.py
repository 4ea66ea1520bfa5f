"""The fleet as it is deployed."""

import http.client
import json
import re
from itertools import product

import openai
import pytest

from gpufleet.validation.registry import load_checks
from tests.fakes import ENGINE_CHECKS, MACHINE_CHECKS
from tests.lab.fleet import API_KEY, MODEL
from tests.support import ROOT, having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

STACK = "/opt/gpufleet/current/stack"
# These need GPUs or --deep.
ELSEWHERE = {
    *("driver.version", "gpu.arch", "gpu.ids", "gpu.memory", "gpu.compute", "gpu.p2p"),
    *("driver.module", "driver.libraries", "driver.fabric-manager", "driver.persistence"),
    *("gpu.count", "gpu.health", "gpu.throttle", "gpu.links"),
    *("extensions.build", "mii.generate", "model.embeddings", "network.collective"),
}


def test_every_check_passes_somewhere_and_none_fails(fleet):
    findings = fleet.assert_healthy()
    passed = {check for _, check in having("pass", findings)} - MACHINE_CHECKS  # which this machine may have
    assert passed == set(load_checks(ROOT)) - ELSEWHERE - ENGINE_CHECKS - MACHINE_CHECKS - {"gpu.uniform"}
    registered = next(one for one in findings if (one["host"], one["check"]) == ("one", "fastchat.registry"))
    assert registered["message"].endswith("prompts chats by the model's own chat template")
    assert {(one["host"], one["check"]) for one in findings} == set(product(fleet.hosts, load_checks(ROOT)))


def test_the_stack_needs_nothing_of_the_host(fleet, store):
    assert fleet.one.sh("ip route show default; command -v java gcc g++ nvcc uv conda; true") == ""
    assert "building deepspeed with cpu_adam" in store.log.read_text()
    assert "building deepspeed" not in fleet.serve_log
    assert fleet.one.sh(f"{STACK}/bin/python -V").startswith("Python 3.11.")
    assert "release 13.0" in fleet.one.sh(f"{STACK}/cuda/bin/nvcc --version")


def test_the_prebuilt_op_computes_with_no_compiler(fleet):
    script = """
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
results = []
for optimizer in (lambda p: DeepSpeedCPUAdam(p, adamw_mode=False), torch.optim.Adam):
    weights = torch.nn.Parameter(torch.linspace(-1, 1, 64))
    stepper = optimizer([weights])
    for _ in range(20):
        weights.grad = 2 * weights.detach()
        stepper.step()
    results.append(weights.detach())
assert not torch.equal(results[0], torch.linspace(-1, 1, 64))
print(torch.version.cuda, torch.allclose(*results, atol=1e-5))
"""
    output = fleet.one.sh(f"DS_ACCELERATOR=cpu {STACK}/bin/python -B -", input=script)
    assert output.splitlines()[-1] == "13.0 True"


@pytest.mark.parametrize("model", [MODEL, "w1", "w2"])
def test_the_openai_client_streams_an_answer(fleet, model):
    chunks = [chunk.choices[0] for chunk in fleet.chat(model)]
    assert "Paris" in "".join(chunk.delta.content or "" for chunk in chunks)
    assert len(chunks) > 3
    assert chunks[-1].finish_reason in ("stop", "length")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_lists_and_completes(fleet):
    assert {model.id for model in fleet.client().models.list()} == {MODEL, "w1", "w2"}
    answer = fleet.client().completions.create(model=MODEL, prompt="1, 2, 3,", max_tokens=3, temperature=0)
    assert "4" in answer.choices[0].text


def test_every_route_of_the_api_needs_the_key(fleet):
    def call(method, path, **headers):
        connection = http.client.HTTPConnection(fleet.ctl.address, 8000, timeout=30)
        connection.request(method, path, "{}", headers)
        with connection.getresponse() as response:
            return response.status, response.read()

    routes = json.loads(call("GET", "/openapi.json", Authorization=f"Bearer {API_KEY}")[1])["paths"]
    assert "/api/v1/chat/completions" in routes
    for path, methods in (routes | {"/docs": ["get"], "/openapi.json": ["get"]}).items():
        for method in methods:
            assert call(method.upper(), path)[0] == 401, path
    with pytest.raises(openai.AuthenticationError):
        fleet.chat(key="wrong")


def test_ports_bind_loopback_unless_a_peer_needs_them(fleet):
    def exposed(host):
        sockets = {line.split()[3] for line in host.sh("ss -Hltn").splitlines()}
        return {one for one in sockets if "127.0.0.1" not in one and not one.endswith(":22")}

    assert exposed(fleet.ctl) == {f"{fleet.ctl.address}:21001", f"{fleet.ctl.address}:8000"}
    assert exposed(fleet.two) == {f"{fleet.two.address}:21002"}


def test_services_run_unprivileged_and_cannot_change_their_stack(fleet):
    assert set(fleet.two.sh("ps -o user= -C java,python").split()) == {"gpufleet"}
    writable = fleet.two.sh(
        "cd / && sudo -u gpufleet find /opt/gpufleet -path '*/var' -prune -o -writable -print; true"
    )
    assert writable == ""


def test_the_api_key_is_in_no_output_log_process_list_or_open_file(fleet):
    plan = fleet.invoke("plan", "--format", "json").text
    seen = fleet.ctl.sh("ps axeww; journalctl --no-pager; systemctl show 'gpufleet-*'")
    assert "start_fastchat.py api" in seen
    assert API_KEY not in fleet.serve_log + plan + seen
    holders = fleet.ctl.sh(
        "grep -rlFf - /etc/systemd /opt/gpufleet --exclude-dir=stacks --exclude-dir=cache", input=API_KEY
    )
    assert fleet.ctl.sh(f"stat -c '%a %U' {holders}") == "400 gpufleet"


def test_torchserve_predicts_only_with_the_printed_key_which_lasts(fleet):
    key = fleet.invoke("key", "--service", "classify").stdout.strip()
    url = "http://127.0.0.1:8080/predictions/sentiment"
    assert "NEGATIVE" in fleet.two.sh(
        f"curl -s {url} -H @- -H 'Content-Type: text/plain' -d 'A dull film.'", input=f"Authorization: Bearer {key}"
    )
    assert "Token Authorization failed" in fleet.two.sh(f"curl -s {url} -d x")
    expires = json.loads(fleet.two.sh("cat /opt/gpufleet/var/classify/key_file.json"))["inference"]["expiration time"]
    assert int(expires[:4]) >= int(fleet.two.sh("date +%Y")) + 9
    assert "--service echo" in fleet.invoke("key", status=2).stderr


def test_the_web_ui_chats_as_the_api_does(fleet):
    script = f"""
import json
from gradio_client import Client
client = Client("http://127.0.0.1:7860", verbose=False)
client.predict({{}}, api_name="/load_demo")
client.predict("{MODEL}", "What is the capital of France?", None, api_name="/add_text")
client.predict(0.0, 1.0, 20, api_name="/bot_response")
client.predict("{MODEL}", "And of Spain?", None, api_name="/add_text")
print(json.dumps(client.predict(0.0, 1.0, 20, api_name="/bot_response")))
"""
    shown = fleet.ctl.sh(f"GRADIO_ANALYTICS_ENABLED=False HF_HUB_OFFLINE=1 {STACK}/bin/python -B -", input=script)
    *texts, last = [text for turn in json.loads(shown.splitlines()[-1]) for text in turn]
    assert texts[1] == "The capital of France is Paris."
    messages = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts, strict=True)
    ]
    answer = fleet.client().chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=20)
    assert last == answer.choices[0].message.content.strip()


def test_status_and_logs(fleet):
    hosts = fleet.workspace.json("status")["hosts"]
    assert {one["name"]: (one["state"], one["url"]) for one in hosts["two"]["services"]} == {
        "w2": ("running", f"http://{fleet.two.address}:21002"),
        "classify": ("running", "http://127.0.0.1:8080"),
        "echo": ("running", "http://127.0.0.1:8083"),
    }
    logs = fleet.invoke("logs", "--service", "w1", "--lines", "2000").stdout
    assert re.findall("^==> (.*) <==", logs, re.MULTILINE) == ["one: w1"]
    assert "Loading the model" in logs


def test_logs_go_only_to_the_journal_which_rotates_them(fleet):
    for host in fleet.hosts.values():
        assert host.sh("find /opt/gpufleet/var -name '*.log'") == ""


@pytest.mark.slow
def test_a_deep_validation_imports_the_stack(fleet):
    findings = fleet.validate("--deep", "--limit", "one", "--only", "stack,extensions.abi,model")
    passed = {finding["check"] for finding in findings if finding["status"] == "pass"}
    assert passed == {"stack.packages", "extensions.abi", "model.files", "model.commit", "model.loadable"}
    assert {"and import", "and loaded"} <= {finding["message"][-10:] for finding in findings}


def test_the_same_services_can_be_examined_as_unmanaged(fleet):
    with fleet.edited(deploy_afterwards=False) as inventory:
        inventory["two"] |= {"managed": False, "python": f"{STACK}/bin/python"}
        fleet.workspace.write(inventory)
        findings = fleet.validate("--limit", "two")
    assert not having("fail", findings) | having("unknown", findings), findings
    assert having("warn", findings) == {("two", "host.firewall")}  # an unmanaged host's firewall is not read
    passed = {check for _, check in having("pass", findings)}
    assert {"stack.packages", "extensions.abi", "fastchat.generate", "torchserve.predict", "torchserve.java"} <= passed
