"""docs/examples.md: each inventory is planned on a simulated machine, and each log is diagnosed as the page says."""

import json
import re
import shlex

import pytest

from gpufleet.agent.probe.model_size import measure
from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.plan.refusals import missing_inputs, refusals
from gpufleet.validation.registry import load_checks
from tests.checks.test_machines import machine as machine
from tests.fakes import bare, flag, fleet_of
from tests.lab.fleet import write_echo_archive
from tests.lab.gpus import EIGHT_A100S, MACHINES, uuid
from tests.support import BIN, ROOT, Workspace, run

SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/examples.md").read_text()))
MII, BLOOM, VICUNA, BAICHUAN, TORCHSERVE = SECTIONS
RTX_3090 = MACHINES["rtx-3090-vm"]
TWO_3090S = RTX_3090 + RTX_3090[RTX_3090.index("\ngpu ") :].replace(uuid(0), uuid(1)).replace(":10.0", ":11.0")
NVCC_11_8 = [{"home": "/usr/local/cuda", "version": "11.8"}]


def published(family, layers, heads, hidden, weights, **more):
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return {"model_type": family, "torch_dtype": "bfloat16", **shape, **more}, weights


BAICHUAN_CODE = {
    "AutoConfig": "configuration_baichuan.BaichuanConfig",
    "AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM",
}
# Their shapes, and the bytes of their weights.
MODELS = {
    "Intel/neural-chat-7b-v3-1@main": published("mistral", 32, 32, 4096, 14_483_464_192, num_key_value_heads=8),
    "lmsys/vicuna-7b-v1.5@main": published("llama", 32, 32, 4096, 13_476_839_424),
    "modelscope/baichuan-inc/Baichuan2-13B-Chat@v2.0.1": published(
        "baichuan", 40, 40, 5120, 27_793_336_320, model_max_length=4096, auto_map=BAICHUAN_CODE
    ),
}


def not_yet_downloaded(config, weights):
    files = {"config.json": 1, "pytorch_model.bin": weights, "configuration_baichuan.py": 1, "modeling_baichuan.py": 1}
    return {"fault": "missing", "replace": True, "size": measure(files, lambda *_: json.dumps(config).encode())}


def blocks(title, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", SECTIONS[title])


def planned(title, gpus, workspace=ROOT, edit=("", ""), **snapshot):
    """The plan of gpu-01, and what would stop a deploy on any host."""
    exec(blocks(title, "python")[0].replace(*edit), groups := {})
    hosts = dict(host for name, group in groups.items() if name[0] != "_" for host in group)
    models = {label: not_yet_downloaded(*model) for label, model in MODELS.items()}
    snapshots = {name: bare(number) for number, name in enumerate(hosts, 1)}
    snapshots["gpu-01"] = bare(9, **gpus.snapshot, models=models, **snapshot)
    plan = make_plan(fleet_of(hosts, workspace), snapshots)
    changes = [Changes.of(host, workspace) for host in plan.values()]
    return plan["gpu-01"], [one.message for host in changes for one in [*refusals(host), *missing_inputs(host)]]


def test_mii_gets_an_nvcc_of_its_own_and_prebuilt_ops(machine):
    plan, stops = planned(MII, machine(RTX_3090), toolkits=NVCC_11_8)
    stack = plan.stack_of(plan.services[0])
    assert (stops, stack.lock.name, stack.build.toolkit, stack.build.architectures) == ([], "cu128", None, ["8.6"])
    assert {"inference_core_ops", "ragged_device_ops", "ragged_ops"} <= set(stack.build.ops)


def test_bloom_gets_its_kernels_and_a_transformers_that_takes_them(machine):
    plan, stops = planned(BLOOM, machine(RTX_3090), toolkits=NVCC_11_8)
    build, transformers = plan.stack.build, plan.stack.lock.version_of("transformers")
    assert (stops, plan.notes, transformers) == ([], [], "4.43.4")
    assert (build.ops, build.architectures) == (["transformer_inference"], ["8.6"])


def test_vicuna_and_its_controller_know_each_other(machine):
    plan, stops = planned(VICUNA, machine(RTX_3090))
    addresses = [flag(plan.services[0], name) for name in ("--controller-address", "--worker-address")]
    assert (stops, addresses) == ([], ["http://192.0.2.1:21001", "http://192.0.2.9:21002"])


@pytest.mark.stack
def test_baichuan_fits_two_gpus_and_not_one(machine, tmp_path):
    assert "warning" not in Workspace(tmp_path).run(*shlex.split(blocks(BAICHUAN, "sh")[0]), timeout=900).text
    plan, stops = planned(BAICHUAN, machine(TWO_3090S), tmp_path)
    worker = plan.services[-1]
    assert (stops, [gpu.index for gpu in worker.gpus], worker.lock.version_of("transformers")) == ([], [0, 1], "4.33.3")
    assert "Baichuan2-13B-Chat runs its own code" in str(plan.notes)
    (refusal,) = planned(BAICHUAN, machine(TWO_3090S), tmp_path, ('"gpu_count": 2', '"gpu_count": 1'))[1]
    assert "baichuan" in refusal and "GiB" in refusal


def test_torchserve_gets_the_free_gpus_as_one_set(machine, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/cat.jpg").write_bytes(b"\xff\xd8")
    write_echo_archive(tmp_path / "models/resnet.mar")
    plan, stops = planned(TORCHSERVE, machine(EIGHT_A100S), tmp_path)
    (service,) = plan.services
    assert (stops, service.lock.name, service.process.env["CUDA_VISIBLE_DEVICES"]) == ([], "cu117", "3,4,5,6,7")
    assert "number_of_gpu=5\n" in service.process.files["config.properties"]


@pytest.mark.parametrize("title", SECTIONS)
def test_its_log_is_diagnosed_as_shown_and_its_checks_exist(title, tmp_path):
    log, shown = blocks(title, "console")[0].removeprefix("$ cat log\n").split("$ gpufleet diagnose log\n")
    (tmp_path / "log").write_text(log)
    assert run(BIN / "gpufleet", "diagnose", "log", cwd=tmp_path, status=None).stdout.startswith(shown)
    named = re.findall(r"`(.*?)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", SECTIONS[title])))
    assert named and set(named) <= set(load_checks(ROOT))
