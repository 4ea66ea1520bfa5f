"""What is said of a model's own code, and when it is tried. lab/test_own_code.py really runs it."""

import json

import pytest

from gpufleet.agent.probe.model_size import measure
from gpufleet.services import own_code
from gpufleet.stacks.lock import load_locks
from gpufleet.stacks.mending import lock_line
from gpufleet.stacks.recipe import derived_text, find_recipes, parse_recipe
from tests.fakes import WORKER, driver, plan_of, sized, workers
from tests.own_code import files
from tests.support import ROOT

LOCKS = load_locks(ROOT)
CPU = {"device": "cpu"}


def models(content):
    sizes = {name: len(one) for name, one in content.items()}
    return sized(**measure(sizes, lambda name, count: content[name][:count]))


def tried(plan):
    service = plan.services[-1]
    return [trial.arguments for trial in service.spec.preflight_trials(service) if trial.action == "own_code.rehearse"]


def test_plan_names_the_code_and_a_deploy_tries_it_as_the_service_would():
    plan = plan_of(CPU | workers({"env": {"PYTHONPATH": "/srv/lib"}}), models=models(files()))
    modules = "configuration_alphabet.py, modeling_alphabet.py, tokenization_alphabet.py"
    assert [note.message for note in plan.notes] == [
        f"w0: org/model runs its own code, as the user gpufleet: {modules}"
    ]
    (arguments,) = tried(plan)
    assert (arguments["runtime"]["stack"], arguments["runtime"]["user"]) == (str(plan.services[1].stack), "gpufleet")
    assert (arguments["auto_class"], arguments["env"]["PYTHONPATH"]) == ("AutoModelForCausalLM", "/srv/lib")


@pytest.mark.parametrize("named", [["t.T", None], {"AutoTokenizer": [None, "t.T"]}])
def test_a_tokenizer_alone_is_own_code_too(named):
    content = files(t="") | {"config.json": b'{"model_type": "llama"}'}
    plan = plan_of(
        CPU | workers({}), models=models(content | {"tokenizer_config.json": json.dumps({"auto_map": named}).encode()})
    )
    assert (plan.notes[0].message.endswith("gpufleet: t.py"), len(tried(plan))) == (True, 1)


def test_mii_runs_only_the_code_of_the_tokenizer_and_the_config():
    plan = plan_of({"mii": [WORKER]}, driver=driver(), models=sized(own_code=["own.py"]))
    (arguments,) = tried(plan)
    assert "runs its own code" in str(plan.notes)
    assert (arguments["auto_class"], arguments["generates"]) == ("AutoConfig", False)


def test_when_nothing_is_tried():
    assert tried(plan_of(CPU | workers({}), models=sized())) == []
    assert tried(plan_of(CPU | workers({}) | {"ignore_checks": ["model.loadable"]}, models=models(files()))) == []
    assert tried(plan_of(CPU | workers({}))), "a model that has not been seen may have some"


@pytest.mark.parametrize(
    ("fault", "written_for", "stack", "added"),
    [
        # The errors of public copies of Baichuan2-13B-Chat's and ChatGLM3's code, under each stack's transformers.
        ("AttributeError: BaichuanTokenizer has no attribute vocab_size", "4.29.2", "cu128", "4.33"),
        ("AttributeError: 'BaichuanTokenizer' object has no attribute 'sp_model'", "4.29.2", "cu128-bloom", "4.33"),
        ("ChatGLMTokenizer._pad() got an unexpected keyword argument 'padding_side'", "4.30.2", "cu130", "4.33"),
        ("'GenerationConfig' object has no attribute '_eos_token_tensor'", "4.44.0", "cu117", "4.41"),
        ("'DynamicCache' object has no attribute 'seen_tokens'", "", "cu130", "4.53"),
        ("ImportError: cannot import name 'Gone'", "4.57.1", "cu130", None),
        ("ImportError: cannot import name 'Gone'", '"; rm -r /', "cu130", None),
    ],
)
def test_the_transformers_that_a_refusal_asks_for(fault, written_for, stack, added):
    found = {"fault": fault, "missing": [], "mismatch": True, "written_for": written_for}
    fix = own_code.refusal("it", found, LOCKS[stack]).fix
    assert f'--base {stack} --add "transformers=={added}.*"' in fix if added else "invoke lock" not in fix


def test_only_a_modules_name_gets_into_the_line():
    found = {"fault": "x", "missing": ["PIL", "$(id)", "flash_attn"], "mismatch": False, "written_for": ""}
    line = 'invoke lock --stack cu130-flash-attn-pillow --base cu130 --add "flash-attn pillow"'
    assert line in own_code.refusal("it", found, LOCKS["cu130"]).fix


def test_a_long_list_gets_a_short_name_that_invoke_lock_takes():
    packages = [f"package-{number}[extra]>=1.{number},<2" for number in range(20)]
    name = lock_line(LOCKS["cu130"], packages).split()[4]
    assert (len(name) < 48, name == lock_line(LOCKS["cu130"], packages[1:]).split()[4]) == (True, False)
    recipe = parse_recipe(derived_text(name, "cu130", packages), ROOT / f"stacks/{name}.toml", find_recipes(ROOT))
    assert set(packages) <= set(recipe.pypi)
