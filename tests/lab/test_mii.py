"""The real DeepSpeed-MII beside cu130, with what gpufleet renders for simulated GPUs. test_mii_ops.py deploys it."""

import json
import re

import pytest

from gpufleet.agent.actions.store import as_stored
from gpufleet.agent.core.disk import link_or_copy
from gpufleet.settings import ModelRef
from gpufleet.stacks.bundle import Bundle
from tests.lab.fleet import SMOLLM
from tests.lab.gpus import NEW_DRIVER, simulate, unplug
from tests.lab.operator import Operator
from tests.support import ROOT, eventually

pytestmark = [pytest.mark.lab, pytest.mark.stack]

RUN = "env PYTHONPATH=/opt/mii /opt/gpufleet/current/run"
FILES = "/opt/chat"
CONFIG = f"""
import json, runpy
from mii.api import _parse_kwargs_to_mii_config
with_current_ids = runpy.run_path("{FILES}/start_mii.py")["with_current_ids"]
config = _parse_kwargs_to_mii_config(**with_current_ids(json.load(open("{FILES}/mii.json"))))
config.generate_replica_configs()
"""
# MII's own gateway, balancer protocol and request checks, before transformers in place of the GPU engine.
RANK_ON_CPU = f"""{CONFIG}
from mii.batching.data_classes import Response
from mii.config import GenerateParamsConfig
from mii.constants import GenerationFinishReason
from mii.grpc_related.modelresponse_server import serve_inference
from transformers import pipeline
generator = pipeline("text-generation", config.model_conf.model_name_or_path, device="cpu")

class Engine:
    def put_request(self, prompt, options):
        wanted = GenerateParamsConfig(prompt_length=1, max_length=1024, **options)
        chosen = wanted.model_dump(include={{"max_new_tokens", "do_sample", "return_full_text"}})
        self.text = generator(prompt, **chosen)[0]["generated_text"]
        return 1
    def get_response(self):
        return 1, Response(self.text, 1, 12, GenerationFinishReason.LENGTH)
    start = shutdown = flush_uid = lambda *_: None

serve_inference(Engine(), config.port_number)
"""
# Parts of `import torch` run under C++ that calls std::terminate for an exception. This import is all like them.
# Its second child shows no variables, like any that is still in execve.
UNDER_CPP = """
import os, signal, subprocess, time
for env in (None, {{}}):
    subprocess.Popen(["sleep", "120"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
try:
    signal.raise_signal(signal.{})
    time.sleep(60)
finally:
    os.abort()
"""


@pytest.fixture(scope="module")
def host(pair):
    return pair[0]


@pytest.fixture(scope="module")
def site(tmp_path_factory, host, store):
    """MII's packages go into a folder of their own, since in a stack they would bring ten minutes of compiling."""
    operator, entry = Operator(tmp_path_factory.mktemp("mii")), host.ssh_data() | {"bundle": str(store.bundle)}
    entry_with_mii = entry | {"mii": [{"name": "chat", **SMOLLM, "gpu_count": 3, "config": {"max_length": 512}}]}
    store.give_stack(host)
    operator.workspace.write({"h": entry | {"device": "cpu"}})
    operator.pyinfra("stack", "-y")
    operator.workspace.write({"h": entry_with_mii})
    operator.gather()
    simulate(host, NEW_DRIVER)
    for name, text in operator.workspace.json("plan")["hosts"]["h"]["services"][0]["files"].items():
        host.write(f"{FILES}/{name}", text.replace("/opt/gpufleet/current/services/chat", FILES))
    unplug(host)

    bundle = Bundle(store.bundle)
    packages = json.loads((ROOT / "stacks/cu130.lock.json").read_text())["extras"]["mii"]["pypi"]
    wheels = " ".join(str(bundle.path(package)) for package in packages)
    host.sh(f"{RUN} uv pip install --quiet --no-deps --no-index --no-cache --target /opt/mii {wheels}")
    model = json.loads(host.sh(f"cat {FILES}/mii.json"))["model_name_or_path"]
    for file in as_stored(bundle.manifest(ModelRef(**SMOLLM))):
        link_or_copy(bundle.path(file), host.opt / model.removeprefix("/opt/") / file["path"])
    return operator


def mii_processes(host):
    return host.sh("pgrep -u gpufleet; true").split()


def test_its_children_stop_with_it(site, host):
    """Even where the manager signals the launcher alone."""
    start = (
        f"GPUFLEET_SERVICE=/tmp MII_CACHE_PATH=/tmp/mii HOME=/tmp {RUN} python {FILES}/start_mii.py {FILES}/mii.json"
    )
    with host.running(f"-p KillMode=process --working-directory /tmp env {start} 600", user="gpufleet"):
        eventually(lambda: len(mii_processes(host)) > 2)
    assert mii_processes(host) == []
    late = host.run(f"cd /tmp && sudo -u gpufleet env {start} 2", status=1).text
    assert "MII's ranks did not start within 2 s" in late
    assert mii_processes(host) == []


@pytest.mark.parametrize(("name", "status", "said"), [("SIGALRM", 1, "did not start"), ("SIGTERM", 0, "stopping")])
def test_it_ends_cleanly_wherever_the_signal_finds_it(site, host, name, status, said):
    host.write(f"/opt/{name}/mii.py", UNDER_CPP.format(name))
    start = f"GPUFLEET_SERVICE=/tmp PYTHONPATH=/opt/{name} /opt/gpufleet/current/run python {FILES}/start_mii.py"
    assert said in host.run(f"cd /tmp && sudo -u gpufleet env {start} {FILES}/mii.json 600", status=status).text
    assert mii_processes(host) == []


@pytest.mark.parametrize("now", [[3, 4, 5], [4, 5, 6]], ids=["as deployed", "renumbered"])
def test_its_own_config_classes_accept_what_is_rendered(site, host, now):
    ids = json.dumps(dict(zip((3, 4, 5), now, strict=True)))
    script = f"{CONFIG}\nprint(config.model_dump_json())"
    config = json.loads(host.sh(f"GPUFLEET_GPU_IDS='{ids}' {RUN} python -", input=script).splitlines()[-1])
    (replica,) = config["model_conf"]["replica_configs"]
    assert (replica["gpu_indices"], replica["tensor_parallel_ports"]) == (now, [50051, 50052, 50053])
    assert (config["restful_api_host"], config["model_conf"]["max_length"]) == ("127.0.0.1", 512)


def test_healthz_does_not_pass_for_a_generation(site, host):
    site.workspace.write({"h": host.ssh_data() | {"managed": False, "mii": [{"name": "chat", **SMOLLM}]}})
    start = f"systemd-run --quiet --setenv MII_CACHE_PATH=/tmp/mii --setenv HOME=/root {RUN} python"
    gateway = "--deployment-name chat --restful-gateway --restful-gateway-port 51080"
    host.sh(f"{start} -m mii.launch.multi_gpu_server {gateway}")
    eventually(lambda: host.sh("curl -s http://localhost:51080/healthz; true") == "ok")
    assert "whatever /healthz says" in site.the_failure("h", "mii.generate", "--only", "mii")["message"]

    host.write("/root/rank.py", RANK_ON_CPU)
    host.sh(f"{start} /root/rank.py")
    eventually(lambda: host.sh("ss -Hltn sport 50050"))
    assert re.match("pass: chat continued .* with ' 17", site.outcomes("--only", "mii")["h", "mii.generate"])
