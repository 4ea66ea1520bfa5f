import pytest

from gpufleet.errors import UsageError
from gpufleet.stacks.agreement import cautions, disagreements
from gpufleet.stacks.cataloguing import write_catalogue
from gpufleet.stacks.lock import StackSpec, load_locks
from gpufleet.stacks.recipe import find_recipes, parse_recipe
from gpufleet.stacks.resolve import write_lock
from tests.support import ROOT, Workspace

LOCKS = load_locks(ROOT)


def parsed(text, name="mine", workspace=ROOT):
    return parse_recipe(text, workspace / f"stacks/{name}.toml", find_recipes(workspace))


@pytest.mark.parametrize("name", ["cu117", "cu128", "cu128-bloom", "cu130"])
def test_a_built_in_lock_is_what_its_recipe_and_writer_give(tmp_path, name):
    lock, recipe = LOCKS[name], parsed((ROOT / f"stacks/{name}.toml").read_text(), name)
    text = (ROOT / f"stacks/{name}.lock.json").read_text()
    assert write_lock(lock, tmp_path).read_text() == text
    assert "://" not in text + (ROOT / "requirements.lock").read_text()
    assert lock.model_dump(include=set(StackSpec.model_fields)) == recipe.model_dump(
        include=set(StackSpec.model_fields)
    )
    whole = lock.with_extras(["mii"])
    pins = dict(entry.split("==") for entry in [*recipe.pypi, *recipe.extras["mii"].pypi] if "==" in entry)
    assert all(whole.version_of(name.partition("[")[0]) == version for name, version in pins.items())
    assert (whole.version_of("fastchat"), lock.version_of("deepspeed-mii")) == (None, None)
    assert {one.name for one in whole.pypi if not one.file.endswith(".whl")} == {"deepspeed", "wavedrom"}
    assert [*disagreements(lock), *cautions(lock)] == []
    (catalogue,) = lock.transformers.catalogues
    written = write_catalogue(catalogue, tmp_path)
    assert written.read_text() == (ROOT / f"stacks/transformers-{lock.version_of('transformers')}.json").read_text()


@pytest.mark.parametrize("name", ["fastchat-light", "tools"])
def test_a_light_lock_is_what_its_recipe_gives_and_runs_wherever_the_oldest_stack_does(tmp_path, name):
    lock, recipe = LOCKS[name], parsed((ROOT / f"stacks/{name}.toml").read_text(), name)
    assert write_lock(lock, tmp_path).read_text() == (ROOT / f"stacks/{name}.lock.json").read_text()
    facts = set(StackSpec.model_fields)
    assert lock.model_dump(include=facts) == recipe.model_dump(include=facts)
    assert (lock.format, lock.least_glibc, list(disagreements(lock))) == (3, LOCKS["cu117"].least_glibc, [])
    assert all(package in LOCKS["cu117"].packages for package in lock.packages)


@pytest.mark.parametrize("name", ["cu117", "cu128", "cu130"])
def test_a_bundle_of_a_torch_stack_has_the_tools_already(name):
    assert all(package in LOCKS[name].packages for package in LOCKS["tools"].packages)


def test_a_recipe_needs_only_python_and_a_glibc():
    recipe = parsed('python = "3.11"\nleast_glibc = "2.17"\nkinds = ["gateway"]\nconda = ["haproxy"]')
    assert (recipe.runnable_kinds, recipe.cuda, recipe.pypi, recipe.oldest_format) == (("gateway",), None, [], 3)
    derived = parsed('base = "fastchat-light"\npypi = ["einops"]')
    assert (derived.kinds, derived.pins_from) == (LOCKS["fastchat-light"].kinds, None)
    assert parsed('base = "cu130"').oldest_format == 2


def test_torch_needs_neither_deepspeed_nor_a_compiler():
    pypi = [package for package in LOCKS["cu130"].pypi if package.name not in ("deepspeed", "nvidia-cuda-nvcc")]
    lock = LOCKS["cu130"].model_copy(update={"deepspeed_ops": {}, "toolkit": None, "conda": [], "pypi": pypi})
    assert list(disagreements(lock)) == []
    assert "is built for CUDA 13.0" in next(disagreements(lock.model_copy(update={"cuda": "12.8"}))).message


def repinned(stack, facts=(), **versions):
    lock = LOCKS[stack].model_copy(update=dict(facts), deep=True)
    for package in [*lock.pypi, *lock.conda]:
        package.version = versions.get(package.name.replace("-", "_"), package.version)
    return lock


@pytest.mark.parametrize(
    ("lock", "words"),
    [
        (
            repinned("cu128", nvidia_cuda_runtime_cu12="12.4.127"),
            "is built for CUDA 12.4, but the stack is for CUDA 12.8",
        ),
        (
            repinned(
                "cu130", {"pypi": [*LOCKS["cu130"].pypi, *(one for one in LOCKS["cu117"].pypi if "-cu11" in one.name)]}
            ),
            "is built for CUDA 11.7, but the stack is for CUDA 13.0",
        ),
        (repinned("cu128", cuda_nvcc_tools="12.6.85"), "but nvcc is 12.6"),
        (repinned("cu130", deepspeed="0.19.4"), "torch 2.14.1 needs C++20"),
        (repinned("cu130", {"least_driver": "550"}), "does not run on driver 550"),
        (repinned("cu117", {"architectures": [(9, 0)]}), "not compiled for 9.0"),
        (repinned("cu117", gxx_impl_linux_64="12.4.0"), "a gcc from 5 to 11"),
        (repinned("cu130", {"pypi": []}), "needs torch"),
    ],
)
def test_pins_that_do_not_agree(lock, words):
    assert [words in fault.message for fault in disagreements(lock)] == [True]


def test_a_derived_recipe_adds_packages_and_replaces_pins(tmp_path):
    recipe = parsed('base = "cu128"\npypi = ["Transformers==4.55.4", "modelscope"]\nimports = ["modelscope"]')
    assert [spec for spec in recipe.pypi if "ransformers" in spec] == ["Transformers==4.55.4"]
    assert (recipe.automatic, recipe.cuda, recipe.pypi[0], recipe.imports[-1]) == (
        False,
        "12.8",
        "torch==2.10.0",
        "modelscope",
    )
    assert parsed('base = "cu128"', "cu128", tmp_path).automatic
    assert set(parsed('base = "cu130"\n[extras.own]\npypi = ["einops"]\nimports = []').extras) == {"mii", "own"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('base = "cu12"', "Did you mean 'cu128'"),
        ('base = "cu128"\npypi = ["--index-url=x"]', "with no URL or option"),
        ('base = "cu128"\npypi = ["x @ file:///x"]', "with no URL or option"),
        ('base = "cu128"\npypi = "einops"', "valid list"),
        ('base = "cu128"\npipy = []', "pipy"),
        ('base = "loop"', "derives from itself"),
        ("base =", "is not TOML"),
        ('base = "tools"\ncuda = "12.8"', "give both cuda and least_driver"),
        ('base = "tools"\ntoolkit = "conda"', "need cuda"),
        ('base = "cu128"\n[deepspeed_ops]\ncpu = []', "a list for cuda"),
    ],
)
def test_a_bad_recipe_is_a_clear_error(tmp_path, text, words):
    (tmp_path / "stacks").mkdir()
    (tmp_path / "stacks/loop.toml").write_text('base = "mine"')
    (tmp_path / "stacks/mine.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        parsed(text, workspace=tmp_path)


@pytest.mark.stack
def test_lock_derives_a_stack_and_moves_only_what_it_must(tmp_path):
    workspace = Workspace(tmp_path)
    words = ("invoke", "lock", "--stack", "mine", "--base", "cu128", "--add")
    refusal = workspace.run(*words, "torch==2.6.0", status=1, timeout=900).stderr
    assert "torch 2.6.0 is built for CUDA 12.4, but the stack is for CUDA 12.8" in refusal
    assert not (tmp_path / "stacks").exists()

    workspace.run(*words, "modelscope transformers==4.57.1", timeout=900)
    mine = load_locks(tmp_path)["mine"]
    assert {one.name for one in LOCKS["cu128"].packages if one not in mine.packages} == {"transformers"}
    assert (mine.version_of("transformers"), bool(mine.version_of("modelscope"))) == ("4.57.1", True)
    assert [one.version for one in mine.transformers.catalogues] == ["4.57.1"]
    assert [mine.transformers.knows(name, "AutoModelForCausalLM") for name in ("gpt_oss", "llava")] == [True, False]
    workspace.write({"@local": {"device": "cpu", "stack": "mine", "prefix": str(tmp_path / "prefix")}})
    assert workspace.json("plan", status=None)["hosts"]["@local"]["stack"] == "mine"
    workspace.run(*words, "modelscope transformers==4.57.1", timeout=900)  # as a fix may be followed twice
    assert "exists already" in workspace.run(*words, "einops", status=2).stderr


@pytest.mark.stack
@pytest.mark.slow
def test_lock_resolves_a_built_in_recipe_anew_with_wheels_for_its_glibc(tmp_path):
    Workspace(tmp_path).run("invoke", "lock", "--stack", "cu117", timeout=900)
    assert (tmp_path / "stacks/cu117.lock.json").is_file()
    files = {package.name: package.file for package in load_locks(tmp_path)["cu117"].packages}
    assert (files["pandas"][-4:], files["openjdk"][:11]) == (".whl", "openjdk-17.")
