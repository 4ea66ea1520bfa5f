import pytest

from gpufleet.plan.changes import Changes
from gpufleet.plan.refusals import stack_refusals
from gpufleet.snapshot.tooling import HostToolkit
from tests.fakes import FakeFleet, driver, plan_of
from tests.support import ROOT

H100, V100, RTX_4090, A100, B200, P100, K20 = (9, 0), (7, 0), (8, 9), (8, 0), (10, 0), (6, 0), (3, 5)


def host(version, *capabilities):
    found = driver([0] * len(capabilities), version)
    for gpu, capability in zip(found.gpus, capabilities, strict=True):
        gpu.capability = capability
    return found


@pytest.mark.parametrize(
    ("found", "glibc", "stack", "why_not_cu130"),
    [
        (host("580.95.05", V100), "2.36", "cu128", "not compiled for GPU 0"),
        (host("580.95.05", H100, V100), "2.36", "cu128", "not compiled for GPU 1"),
        (host("550.54.15", RTX_4090), "2.36", "cu128", "needs driver 580 or newer, and the host has 550.54.15"),
        (host("515.105.01", A100), "2.36", "cu117", "needs driver 580"),
        (host("580.95.05", P100), "2.36", "cu117", "not compiled for GPU 0"),
        (host("580.95.05", A100), "2.17", "cu117", "needs glibc 2.28, and the host has 2.17"),
    ],
)
def test_auto_takes_the_newest_that_suits_and_says_why(found, glibc, stack, why_not_cu130):
    plan = plan_of({}, driver=found, glibc=glibc)
    assert (plan.stack.lock.name, plan.problems) == (stack, [])
    assert why_not_cu130 in plan.stack.passed_over["cu130"]


def test_older_stacks_lose_to_a_newer_one():
    stack = plan_of({}, driver=host("580.95.05", H100)).stack
    assert (stack.lock.name, stack.passed_over["cu128"]) == ("cu130", "cu130 is newer")


@pytest.mark.parametrize(
    ("stack", "found", "check", "words"),
    [
        ("auto", host("515.105.01", H100), "driver.version", "Upgrade the driver to 525"),
        ("auto", host("550.54.15", B200), "driver.version", "Upgrade the driver to 570"),
        ("auto", host("450.51.06", V100), "driver.version", "Upgrade the driver to 450.80.02"),
        ("auto", host("470.256.02", K20), "gpu.arch", "Use a stack that is"),
        (
            "cu130",
            host("550.54.15", A100),
            "driver.version",
            'to 580 or newer, or set "device": "cpu". Or set "stack": "cu128"',
        ),
        ("cu117", host("580.95.05", H100), "gpu.arch", '"stack": "cu130"'),
    ],
)
def test_where_none_fits_the_fix_names_what_is_needed(stack, found, check, words):
    plan = plan_of({"stack": stack}, driver=found)
    assert ([problem.check for problem in plan.problems], plan.release) == ([check], None)
    assert words in plan.problems[0].fix


def test_a_host_keeps_its_stack_until_the_inventory_names_another():
    fleet = FakeFleet({"h": {}}, driver=host("550.54.15", A100))
    fleet.snapshots["h"].driver.version = "580.95.05"
    assert not fleet.changes("h").stack_is_due
    assert 'keeps cu128 until it has "stack": "cu130"' in fleet.plan()["h"].stack.passed_over["cu130"]
    fleet.snapshots["h"].stack = None
    assert fleet.plan()["h"].stack.lock.name == "cu128"
    fleet.hosts["h"]["stack"] = "cu130"
    assert fleet.plan()["h"].stack.lock.name == "cu130"


def test_identical_hosts_share_a_wheel():
    def wheel(*gpus, ops=None, **snapshot):
        return plan_of({"deepspeed_ops": ops}, driver=host("580.95.05", *gpus), **snapshot).stack.wheel

    assert wheel(A100) == wheel(A100, A100, cpu_type="other", paths={"prefix": "/srv/x", "user": "gpufleet"})
    assert len({wheel(A100), wheel(H100), wheel(A100, H100), wheel(A100, glibc="2.17")}) == 4
    assert wheel(A100, ops=["cpu_adam"]) != wheel(A100, ops=["cpu_adam"], cpu_type="other")


@pytest.mark.parametrize(
    ("versions", "chosen", "architecture"),
    [(["12.1", "11.8", "11.2"], "11.8", "8.9"), (["11.8", "11.7"], "11.7", "8.6"), (["11.0"], "11.0", "8.0")],
)
def test_cu117_takes_the_hosts_nearest_cuda_11(versions, chosen, architecture):
    toolkits = [HostToolkit(home=f"/usr/local/cuda-{version}", version=version) for version in versions]
    build = plan_of({"stack": "cu117"}, driver=host("550.54.15", RTX_4090), toolkits=toolkits).stack.build
    assert (build.toolkit.version, build.ops, build.architectures) == (chosen, ["fused_adam"], [architecture])


def test_without_one_it_says_which_ops_it_goes_without():
    toolkits = [HostToolkit(home="/usr/local/cuda", version="12.1")]
    plan = plan_of({}, driver=host("515.105.01", A100), toolkits=toolkits)
    assert (plan.stack.build.ops, plan.problems) == ([], [])
    assert plan.notes[0].message.endswith("cu117 goes without fused_adam")
    assert plan_of({}, driver=host("550.54.15", A100), toolkits=toolkits).stack.build.toolkit is None


CUDA_11 = [HostToolkit(home="/usr/local/cuda", version="11.8")]


@pytest.mark.parametrize(
    ("data", "driver_and_gpu", "toolkits", "words"),
    [
        ({"deepspeed_ops": ["transformer_inference"]}, ("515.105.01", A100), [], "has no CUDA 11 toolkit"),
        ({"deepspeed_ops": ["fused_adam"]}, ("515.105.01", A100), [], "deepspeed_ops has fused_adam, and"),
        ({"deepspeed_ops": ["cutlass_ops"]}, ("550.54.15", V100), [], "needs compute capability 8.0, and the GPUs"),
        ({"deepspeed_ops": ["transformer_inference"]}, ("470.256.02", (5, 2)), CUDA_11, "needs compute capability 6.0"),
        ({"deepspeed_ops": ["fused_lamb"], "device": "auto"}, ("418.87.00", V100), [], "for device cpu"),
    ],
)
def test_an_op_that_is_named_and_cannot_be_built_is_refused(data, driver_and_gpu, toolkits, words):
    plan = plan_of(data, driver=host(*driver_and_gpu), toolkits=toolkits)
    (refusal,) = stack_refusals(Changes.of(plan, ROOT))
    assert (words in refusal.message, plan.release, plan.notes) == (True, None, [])


@pytest.mark.parametrize(
    ("stack", "fix"),
    [("cu130", 'Set "stack": "cu128-bloom".'), ("cu117", '--add "transformers==4.43.4"'), ("cu128-bloom", None)],
)
def test_a_stack_that_builds_the_injected_kernels_says_if_bloom_cannot_have_them(stack, fix):
    data = {"stack": stack, "deepspeed_ops": ["transformer_inference"]}
    plan = plan_of(data, driver=host("580.95.05", A100), toolkits=CUDA_11)
    assert (plan.problems, [fix in note.fix for note in plan.notes]) == ([], [True] * bool(fix))


def test_a_host_whose_services_need_no_gpu_yet_gets_a_stack_for_its_gpus():
    stack = plan_of({"fastchat_controller": {}}, driver=host("550.54.15", A100)).stack
    assert (stack.lock.name, stack.build.accelerator) == ("cu128", "cpu")
