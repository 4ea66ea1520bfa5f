"""vLLM's stacks on the simulated driver, with no host: its own config judges what the plan renders, and it compiles."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from gpufleet.agent.core.layout import stack_environment
from gpufleet.agent.probe.model_size import of_files
from gpufleet.agent.scripts import vllm_settings
from gpufleet.services import vllm_flags
from gpufleet.services.base import launcher
from gpufleet.snapshot.hardware import Driver, Gpu
from tests.fakes import driver, flag, plan_of
from tests.lab import gpus, vllm
from tests.lab.hosts import lab
from tests.support import header, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

HERE = Path(__file__).parent
MACHINES = {
    "vllm-cu130": ("580.95.05", ["H100"] * 4),
    "vllm-cu128": ("535.183.01", ["A100"] * 4),
    "vllm-cu128 on Volta": ("580.95.05", ["V100"] * 4),
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 4096}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 2, "max_position_embeddings": 8192}
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser"]
CASES = {
    "pair": {"gpus": [3, 1], "api_key": {"env": "KEY"}, "args": [*TOOLS, "hermes"]},
    "four": {"gpu_count": 4, "args": ["--max_model_len=4K"]},
    "shared": {"gpus": [2], "share_gpus": True, "task": "embed"},
    "unknown flag": {"args": ["--swap-spaces", "4"]},
    "wrong value": {"args": ["--dtype", "int3"]},
    "tool parser": {"args": [*TOOLS, "hermez"]},
    "reasoning parser": {"args": ["--reasoning-parser", "qwen"]},
    "no tool parser": {"args": TOOLS[:1]},
    "long": {"args": ["--max-model-len", "9000"]},
    "help": {"args": ["--help"]},
}


def planned(change, model, version, names):
    found = [
        Gpu(index=index, uuid=gpus.uuid(index), name=name, capability=capability.split("."), total_mib=total)
        for index, name in enumerate(names)
        for capability, total in [gpus.GPUS[name]]
    ]
    state = {"fault": None, "replace": False, "size": of_files({path.name: path for path in model.iterdir()})}
    data = {"serve": [{"kind": "vllm", "name": "chat", "model": str(model)} | change]}
    plan = plan_of(data, driver=Driver(version=version, gpus=found), models={str(model): state})
    assert not plan.problems
    return plan.services[0]


def slow_but_first(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(place)) for place, name in enumerate(names)]


@pytest.fixture(scope="module", params=slow_but_first(MACHINES))
def judged(request, store, tmp_path_factory):
    """Each case's service, and what vLLM made of it. One process judges all, since vLLM takes long to import."""
    name, machine = request.param.split()[0], MACHINES[request.param]
    stack, folder, model = store.vllm(name), tmp_path_factory.mktemp("vllm"), tmp_path_factory.mktemp("model")
    gpus.build_driver(folder, for_torch=True)
    gpus.build_cuda(folder)
    (folder / "machine.txt").write_text(gpus.machine(machine[0], *machine[1]))
    (model / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 32}))
    (model / "model.safetensors").write_bytes(header(weights=("BF16", 2**30, 2**31)))
    services = {case: planned(change, model, *machine) for case, change in CASES.items()}
    wren = shutil.copytree(model, folder / "wren")
    (wren / "config.json").write_text('{"model_type": "wren", "architectures": ["WrenForCausalLM"]}')
    services["architecture"] = planned({}, wren, *machine)
    assert {one.lock.name for one in services.values()} == {name}
    calls = {case: one.spec.preflight_trials(one)[0].arguments for case, one in services.items()}
    env = stack_environment(stack, "cuda", folder) | calls["four"]["env"] | {"TMPDIR": str(folder)}
    env |= {"LD_LIBRARY_PATH": str(folder), "SIMNVML_FILE": str(folder / "machine.txt")}
    (folder / "key").write_text("the-key")
    (folder / "vllm_guard.py").write_text(launcher("vllm_guard.py"))
    env |= {"GPUFLEET_KEY_FILE": str(folder / "key"), "PYTHONPATH": str(folder)}
    cases = json.dumps({case: [call["arguments"], call["env"]] for case, call in calls.items()})
    judge = [stack / "bin/python", "-P", HERE / "vllm_judge.py", vllm_settings.__file__]
    return services, json.loads(run(*judge, env=env, cwd=folder, input=cases, timeout=900).stdout)


def test_vllm_takes_what_is_rendered_and_maps_the_planned_gpus(judged):
    services, found = judged
    for case, indexes in {"pair": [3, 1], "four": [0, 1, 2, 3], "shared": [2]}.items():
        assert found[case].get("gpus") == indexes, found[case]
        assert found[case]["platform"] == "cuda"
        assert found[case]["share"] == float(flag(services[case], "--gpu-memory-utilization")) <= 0.92
    assert (found["pair"]["context"], found["four"]["context"]) == (-1, 4096)
    assert (found["pair"]["runner"], found["shared"]["runner"]) == ("generate", "pooling")
    assert (found["pair"]["cache"], found["shared"]["cache"]) == (None, 144 << 20)
    assert found["pair"]["dtype"] == ("torch.float16" if services["pair"].gpus[0].name == "V100" else "torch.bfloat16")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("unknown flag", "unrecognized arguments: --swap-spaces 4"),
        ("wrong value", "invalid choice: 'int3'"),
        ("tool parser", "--tool-call-parser hermez is none of"),
        ("reasoning parser", "--reasoning-parser qwen is none of"),
        ("no tool parser", "requires --tool-call-parser"),
        ("long", "(9000) is greater than the derived max_model_len"),
        ("architecture", "does not recognize this architecture"),
        ("help", "prints a text and exits"),
    ],
)
def test_vllm_refuses_bad_settings_in_its_own_words(judged, case, words):
    fault = judged[1][case]["fault"]
    assert words in fault
    assert "pydantic" not in fault
    assert judged[1][case]["without the model"] == (None if case in ("long", "architecture") else fault)


def test_its_app_takes_the_guard(judged):
    guarded = {"/invocations": [401, 405], "/v1/completions": [401, 405], "/version": [401, 200]}
    assert judged[1]["statuses"] == guarded | {"/metrics": [200, 200]}


def test_no_spelling_of_a_reserved_flag_is_missed_and_no_other_flag_is_refused(judged):
    for names in judged[1]["spellings"]:
        names = [name for name in names if not name.startswith("--no-") and name != "-h"]
        refused = {any(vllm_flags.means(name, reserved) for reserved in vllm_flags.RESERVED) for name in names}
        assert refused <= {bool(set(names) & vllm_flags.RESERVED.keys())}, names


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("vllm-cu130", "small"),
        *(pytest.param(name, "sampler", marks=pytest.mark.slow) for name in ("vllm-cu130", "vllm-cu128")),
    ],
)
def test_it_builds_its_kernels_on_a_host_without_a_compiler(store, name, what):
    version, names = MACHINES[name]
    service = plan_of({"serve": [vllm.CHAT | {"env": {}, "stack": name}]}, driver=driver()).services[0]
    with lab(1) as (host,):
        store.give_vllm(host, on_gpus=True, name=name)
        gpus.simulate(host, gpus.machine(version, *names), for_torch=True)
        assert host.run("command -v cc gcc nvcc", status=None).stdout == ""
        host.write(f"{service.work}/start.py", launcher("start_vllm.py"))
        host.write(f"{service.work}/builds.py", (HERE / "vllm_builds.py").read_text())
        env = shlex.join(f"{key}={value}" for key, value in service.process.env.items())
        command = f"cd {service.work} && env -i {env} python start.py builds.py {what}"
        output = host.run(command, status=1, timeout=3000).text  # to the launcher, every end is a failure
        assert "all built" in output, output
