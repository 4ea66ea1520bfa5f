"""What prune deletes, and all that it must not."""

import json
import subprocess

import pytest

from gpufleet.agent.actions import prune, release
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from tests.agent.bench import bench


def add_model(layout, name, revision="main"):
    folder = layout.model(f"org/{name}", revision)
    folder.mkdir(parents=True)
    (folder / "weights").write_bytes(bytes(100_000))
    files = {"weights": {"size": 100_000, "sha256": "0"}}
    manifest = {"format": 1, "model": f"org/{name}", "commit": "c", "files": files}
    (folder.parent / "gpufleet-model.json").write_text(json.dumps(manifest))
    return folder


def add_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(8192))
    return path


def fates(found):
    return {one["path"].split("/")[-2]: one["stays"] for one in found if one["kind"] == "model"}


def test_only_what_no_kept_release_and_no_plan_needs_goes(host):
    layout = host.layout
    host.switch(a="0")
    names = ("oldest", "previous", "current", "planned", "annotated")
    models = {name: add_model(layout, name) for name in names} | {"main2": add_model(layout, "current", "mai")}
    for name in names[:3]:
        host.switch(stack=name, a=f"--model {models[name]}")
    failed, staged = host.add_stack("failed"), host.add_stack("staged")
    gone = [add_file(layout.files / ("a" * 64) / "x.whl"), add_file(layout.wheels / f"deepspeed-{'b' * 12}/x.whl")]
    gone += [add_file(layout.archives / f"m-{'c' * 12}.mar"), failed, models["oldest"], models["main2"]]
    theirs = [
        layout.files / "notes",
        layout.models / "mine/v1/weights",
        layout.stacks / "backup-202612311200/x",
        models["annotated"] / "notes",
    ]
    stay = [*map(add_file, theirs), staged, *(models[name] / "weights" for name in names[1:4])]
    planned, before = [str(models["planned"]), staged.name], host.files()

    listed = prune.leftovers(layout, planned, [])
    assert (host.files(), sum(one["bytes"] for one in listed) > 300_000) == (before, True)
    assert fates(prune.free(layout, planned, []))["org--annotated"].startswith("it holds files that gpufleet did not")
    assert ([path for path in gone if path.exists()], [path for path in stay if not path.exists()]) == ([], [])
    assert prune.leftovers(layout, planned, []) == []
    release.go_back(layout, [])
    assert host.faults() == []


def test_a_model_that_another_host_or_a_process_may_use_stays(host, tmp_path, monkeypatch):
    host.switch(a="1")
    shared = Layout(str(host.layout.prefix), host.layout.user, str(tmp_path / "shared"))
    models = [add_model(shared, "theirs"), add_model(host.layout, "own")]
    assert fates(prune.leftovers(shared, [], [])) == {
        "org--theirs": "other hosts may share that folder",
        "org--own": None,
    }
    assert all(fates(prune.free(shared, [], [str(host.layout.models)])).values())
    (tmp_path / "etab").write_text(f"{models[1]}\t*(ro)\n")
    with monkeypatch.context() as patch:
        patch.setattr(prune, "EXPORTS", tmp_path / "etab")
        assert all(fates(prune.free(shared, [], [])).values())
    with open(models[1] / "weights") as file, subprocess.Popen(["sleep", "60"], stdin=file) as reader:
        assert fates(prune.free(shared, [], []))["org--own"] == "a process uses it"
        reader.kill()
    assert all((folder / "weights").exists() for folder in models)


def test_a_models_folder_that_is_mounted_may_be_shared(public, mount, monkeypatch):
    with bench(public / "prefix", monkeypatch) as host:
        host.switch(a="1")
        (public / "elsewhere").mkdir()
        mount(host.layout.models, "--bind", public / "elsewhere")
        model = add_model(host.layout, "m")
        assert fates(prune.free(host.layout, [], [])) == {"org--m": "other hosts may share that folder"}
        assert (model / "weights").exists()


@pytest.mark.parametrize("record", ["releases/{}/release.json", "state/host/history.json"])
def test_nothing_goes_while_a_kept_release_cannot_be_read(host, record):
    previous = host.switch(a="1")
    host.switch(a="2")
    model = add_model(host.layout, "m")
    (host.layout.prefix / record.format(previous)).write_text("{")
    with pytest.raises(HostError, match="what it needs is unknown"):
        prune.free(host.layout, [], [])
    assert model.exists()
