"""Removal and pruning delete only what gpufleet made."""

import json
import os
import time

import pytest

from gpufleet.agent.actions import release
from gpufleet.agent.core import prefix
from gpufleet.agent.core.deleting import delete
from tests.agent.bench import bench

THEIRS = """notes.txt logs/train.log archives/2025.tar archives/mine.mar models/my-finetune/model.safetensors
models/org--m/main/m/adapter.bin cache/datasets/x var/results/x secrets/tls/key.pem secrets/a/notes state/terraform.json
releases/v1.0/x stacks/mine/x supervisor/my.conf current/train.py current/services/a/extra.conf"""
OURS = f"""cache/files/{"a" * 64}/p.whl cache/wheels/deepspeed-{"a" * 12}/d.whl archives/m-{"a" * 12}.mar logs/a.log
logs/a.log.1 var/a/tmp/x models/org--m/main/m/config.json models/org--m/main/.lock models/org--m/main/.partial/x"""


def plant(root, names):
    for path in (root / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("data")
    return {str((root / name).resolve().relative_to(root)) for name in names.split()}


def later(path):
    os.utime(path, (time.time() + 5,) * 2)


def test_removal_keeps_the_users_files_and_says_so(host, capsys):
    root = host.layout.prefix
    host.switch(a="1", secrets={"a": {"api_key": "key"}})
    plant(root, OURS)
    manifest = {"format": 1, "model": "org/m", "files": {"config.json": {}}}
    (root / "models/org--m/main/gpufleet-model.json").write_text(json.dumps(manifest))
    theirs = plant(root, f"{THEIRS} current/stack/notes.txt")
    later(root / "current/stack/notes.txt")
    release.remove(host.layout)
    assert {name for name in host.files() if "/.not-a-stack" not in name} == {*theirs, "gpufleet.json"}
    assert f"left, as mounted there or not made by gpufleet: {root}/archives" in capsys.readouterr().out
    assert not prefix.is_installed(host.layout)
    host.switch(stack="new", a="1")
    release.remove(host.layout)
    assert theirs < set(host.files())


def test_pruning_keeps_the_users_files_and_says_so(host, capsys):
    root = host.layout.prefix
    first = host.switch(stack="old", a="1", secrets={"a": {"api_key": "key"}})
    stack = (root / "current/stack").resolve()
    theirs = plant(root, f"{THEIRS} current/stack/notes.txt")
    later(stack / "notes.txt")
    host.switch(a="2")
    assert (stack / "bin/python").exists()
    host.switch(a="3")
    assert theirs <= set(host.files())
    gone = (stack / "bin", root / "releases" / first / "release.json", root / "secrets/a/api_key")
    assert not any(path.exists() for path in gone)
    output = capsys.readouterr().out
    assert (f"{stack}/notes.txt" in output, f"{first}/train.py" in output) == (True, True)


@pytest.mark.parametrize(
    "place", ["models", "cache", "var/a/data", "current/stack/lib/data", "current/services/a/data"]
)
def test_no_mount_is_crossed(public, mount, monkeypatch, capsys, place):
    with bench(public / "prefix", monkeypatch) as host:
        host.switch(a="1")
        theirs = plant(public / "nas", f"team-model/w files/{'a' * 64}/p.whl org--m/main/.lock")
        target = mount((host.layout.prefix / place).resolve(), "--bind", public / "nas")
        release.remove(host.layout)
    assert all((public / "nas" / name).exists() for name in theirs)
    assert str(target) in capsys.readouterr().out


def test_a_working_directory_keeps_the_files_of_other_users(public, guest, monkeypatch):
    with bench(public / "prefix", monkeypatch) as host:
        host.switch(a="1")
        plant(host.layout.prefix, "var/a/own var/a/theirs")
        os.chown(host.layout.var / "a/theirs", guest.pw_uid, guest.pw_gid)
        release.remove(host.layout)
    assert set(host.files()) == {"var/a/theirs", "gpufleet.json"}


def test_no_link_is_followed(tmp_path):
    plant(tmp_path, "theirs/x ours/y")
    (tmp_path / "ours/link").symlink_to(tmp_path / "theirs")
    delete(tmp_path / "ours")
    assert [path.name for path in tmp_path.rglob("*")] == ["theirs", "x"]
