import pytest

from gpufleet.diagnosis import diagnose_text
from gpufleet.diagnosis.packages import load_packages

SITE = "/env/lib/python3.11/site-packages"


def causes(error, *frames):
    lines = [f'  File "{path}", line 9, in {function}' for path, _, function in (one.partition(":") for one in frames)]
    return diagnose_text("\n".join(["Traceback (most recent call last):", *lines, error])).causes


@pytest.mark.parametrize(
    ("error", "frames", "caller", "owner"),
    [
        (
            "AttributeError: 'InferenceEngineV2' object has no attribute 'x'",
            ["/src/mii/batch.py:f"],
            "deepspeed-mii",
            "deepspeed",
        ),
        ("AttributeError: module 'triton.language' has no attribute 'x'", [f"{SITE}/vllm/ops.py:f"], "vllm", "triton"),
        (
            "ImportError: cannot import name 'x' from 'accelerate.utils'",
            [f"{SITE}/peft/a.py:<module>"],
            "peft",
            "accelerate",
        ),
        ("ModuleNotFoundError: No module named 'vllm.wren'", [f"{SITE}/sglang/a.py:<module>"], "sglang", "vllm"),
        (
            "TypeError: Accelerator.__init__() got an unexpected keyword argument 'x'",
            [f"{SITE}/trl/a.py:f"],
            "trl",
            "accelerate",
        ),
        (
            "TypeError: LLMEngine.step() missing 1 required positional argument: 'x'",
            [f"{SITE}/verl/a.py:f"],
            "verl",
            "vllm",
        ),
        (
            "AttributeError: 'Wren' object has no attribute 'x'",
            [f"{SITE}/heron/a.py:f", f"{SITE}/wren/b.py:__getattr__"],
            "heron",
            "wren",
        ),
        (
            "AttributeError: 'QwenConfig' object has no attribute 'x'",
            ["/cache/transformers_modules/wren/modeling.py:f", f"{SITE}/transformers/generation/utils.py:generate"],
            "the model's own code",
            "transformers",
        ),
    ],
)
def test_both_packages_are_named(error, frames, caller, owner):
    cause = causes(error, "/home/ada/run.py:<module>", *frames)[0]
    assert (cause.check, cause.values) == ("stack.packages", {"caller": caller, "owner": owner})
    assert caller in cause.message and owner in cause.fix


@pytest.mark.parametrize(
    "error",
    [
        "AttributeError: 'LlamaConfig' object has no attribute 'hiden_size'",
        "AttributeError: module 'torch' has no attribute 'tensr'. Did you mean: 'tensor'?",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "TypeError: Trainer.__init__() got an unexpected keyword argument 'modle'. Did you mean 'model'?",
        "AttributeError: 'dict' object has no attribute 'model_dump'",
        "TypeError: train() missing 1 required positional argument: 'data'",
        "ImportError: cannot import name 'load' from 'reader' (/home/ada/reader.py)",
    ],
)
def test_a_mistake_in_the_programs_own_code_is_no_cause(error):
    assert causes(error, "/home/ada/run.py:main") == []


def test_a_known_change_gives_the_version():
    for wanted, phrases in load_packages().changes.items():
        for phrase in phrases:
            kind = (
                "AttributeError: 'A"
                if "attribute" in phrase
                else "TypeError: "
                if "keyword" in phrase
                else "ImportError: "
            )
            words = {"has": "' object ", "une": "f() got an "}.get(phrase[:3], "")
            error = f"{kind}{words}{phrase}".replace("TypeError: _", "TypeError: A._")
            assert f"pip install '{wanted}'" in causes(error, "/home/ada/run.py:main")[0].fix, phrase


def test_a_far_fetched_suggestion_is_no_typo():
    (cause,) = causes("AttributeError: module 'torch' has no attribute 'xpu'. Did you mean: 'cpu'?", "/ada/run.py:main")
    assert cause.values["owner"] == "torch"


@pytest.mark.parametrize("name", ["Fp8Config", "Qwen2ForCausalLM"])
def test_a_packages_own_class_is_not_blamed_on_another(name):
    (cause,) = causes(f"AttributeError: '{name}' object has no attribute 'x'", f"{SITE}/vllm/a.py:f")
    assert (cause.known, cause.values) == (False, {"caller": "vllm"})


def test_an_unnamed_constructor_is_found_in_the_source_line():
    lines = [
        '  File "/env/site-packages/transformers/trainer.py", line 90, in _prepare',
        "    model = FSDP(",
        "TypeError: __init__() got an unexpected keyword argument 'ring'",
    ]
    assert diagnose_text("\n".join(lines)).causes[0].values == {"caller": "transformers", "owner": "torch"}


@pytest.mark.parametrize(
    ("error", "command"),
    [
        ("AttributeError: module 'triton' has no attribute 'x'", "pip install -U vllm triton`"),
        ("ModuleNotFoundError: No module named 'google.protobuf'", "pip install protobuf`"),
        ("AttributeError: module 'lib' has no attribute 'X509_V_FLAG_CB_ISSUER_CHECK'", None),
        ("ImportError: cannot import name 'a' from 'wren_tools' (/ada/wren_tools.py)", None),
    ],
)
def test_a_command_names_only_packages_that_are_known(error, command):
    fix = causes(error, f"{SITE}/vllm/a.py:f")[0].fix
    assert command in fix if command else "pip install" not in fix


def test_a_class_with_an_everyday_name_is_put_down_to_no_package():
    assert "httpx" not in repr(causes("AttributeError: 'Client' object has no attribute 'x'", f"{SITE}/boto3/a.py:f"))
