import re
import shlex

import pytest

from gpufleet.fleet.fleet import InventoryError
from gpufleet.plan.refusals import missing_inputs, refusals
from gpufleet.services.requirements import read_requirements
from tests.fakes import FakeFleet, plan_of
from tests.lab.fleet import write_echo_archive

PLAIN = "einops>=0.7\ntimm[extra]==1.0.9\n"


def host(**models):
    return {"device": "cpu", "torchserve": [{"name": "ts", "models": models}]}


def needing(*requirements):
    return {"handler": "image_classifier", "sample": "x", "requirements": list(requirements)}


def added(problem):
    words = shlex.split(re.search("`(invoke lock .*?)`", problem.fix)[1])
    assert words[words.index("--base") + 1] == "cu130"
    return words[words.index("--add") + 1].split()


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        "# Für das Modell\n\n  einops >= 0.7  # tensors\n\ttimm [extra] == 1.0.9".encode("cp1252"),
        b"einops>=0.7 \\\r\n  --hash=sha256:00 \\\r\n  --hash=sha256:11\r\n  # via x\r\ntimm[extra]==1.0.9 \\\r\n",
        b"--extra-index-url http://127.0.0.1/simple\n-f wheels\n--pre\n-r ../base.txt\ntimm[extra]==1.0.9",
    ],
)
def test_a_file_is_read_as_people_save_it(data):
    files = {"m/requirements.txt": data, "base.txt": b"einops>=0.7\n--requirement=m/requirements.txt"}
    assert list(map(str, read_requirements("m/requirements.txt", files.__getitem__))) == PLAIN.split()


def test_what_the_stack_has_passes():
    met = needing("NumPy", "Transformers >= 4.30, <5", "torch==2.14.1+cu130", "typing_extensions")
    others = needing("pywin32; sys_platform == 'win32'", "tomli; python_version < '3.11'")
    plan = plan_of(host(a=met, b=others))
    assert (plan.problems, plan.notes) == ([], [])


def test_one_line_adds_what_all_the_models_lack_and_unpins_nothing_else():
    a, b = needing("torch", "Ein_Ops >= 0.7", "transformers<4.50"), needing("ein-ops[x]<1; os_name == 'posix'")
    (problem,) = plan_of(host(a=a, b=b)).problems
    assert problem.message.startswith("ts cannot load a, b: cu130 lacks")
    assert "transformers<4.50 (it has 4.57.6)" in problem.message
    assert added(problem) == ["ein-ops[x]<1,>=0.7", "transformers<4.50"]


def test_requirements_that_contradict_each_other_get_no_line():
    (problem,) = plan_of(host(a=needing("einops==0.7.0"), b=needing("einops>=0.8"))).problems
    assert ("no stack can meet" in problem.message, "invoke lock" in problem.fix) == (True, False)


def test_extras_of_a_package_that_is_there_are_a_note_whose_line_keeps_its_version():
    plan = plan_of(host(a=needing("transformers[vision]")))
    assert (plan.problems, added(plan.notes[0])) == ([], ["transformers[vision]==4.57.6"])


@pytest.mark.parametrize("line", ["-e .", "git+https://me:secret@localhost/x.git", "x @ file:///x", "x-1-py3.whl"])
def test_what_no_lock_can_hold_is_refused_by_its_file(tmp_path, line):
    (tmp_path / "r.txt").write_text(f"numpy\n{line}\n")
    (problem,) = plan_of(host(a=needing() | {"requirements": "r.txt"}), tmp_path).problems
    assert re.search("r.txt: .* is no package of an index", problem.message)
    assert "secret" not in problem.message


def test_a_missing_file_stops_a_deploy(tmp_path):
    changes = FakeFleet({"h": host(a=needing() | {"requirements": "r.txt"})}, tmp_path).changes("h")
    assert ["r.txt, the requirements of a" in one.message for one in missing_inputs(changes)] == [True]


def test_an_archives_own_file_counts_unless_the_inventory_replaces_it(tmp_path):
    write_echo_archive(tmp_path / "e.mar", requirements="numpy\nhumanize\n")
    (problem,) = plan_of(host(e={"archive": "e.mar"}), tmp_path).problems
    assert (added(problem), "give the model `requirements`" in problem.fix) == (["humanize"], True)
    assert not plan_of(host(e={"archive": "e.mar", "requirements": []}), tmp_path).problems


def test_a_running_model_is_excused_from_its_archives_file_alone(tmp_path):
    write_echo_archive(tmp_path / "e.mar", requirements="humanize\n")
    model = {"archive": "e.mar", "sample": "x", "requirements": []}
    fake = FakeFleet({"h": host(m=model)}, tmp_path)
    del model["requirements"]
    assert not refusals(fake.changes("h"))
    model["requirements"] = ["humanize"]
    assert '--add "humanize"' in fake.only_fault("fail", "h", "model.loadable")
    del model["requirements"]
    write_echo_archive(tmp_path / "e.mar", requirements="humanize\ntimm\n")
    assert added(refusals(fake.changes("h"))[0]) == ["humanize", "timm"]


def test_a_pin_of_another_torch_gets_no_line_that_would_fail():
    (problem,) = plan_of(host(a=needing("torch==2.1.0", "humanize"))).problems
    assert (problem.fix.startswith("Loosen that pin"), "invoke lock" in problem.fix) == (True, False)


def test_a_marker_that_compares_nothing_is_a_mistake_of_the_inventory():
    with pytest.raises(InventoryError, match="is no package of an index"):
        plan_of(host(a=needing("x; python_version ~= 'a'")))
