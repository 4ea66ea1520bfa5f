"""Against real processes."""

import getpass
import os
import subprocess
from contextlib import contextmanager

import pytest

from gpufleet.agent.actions.build_locks import remove_if_stale
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe import build_locks
from tests.support import eventually


@pytest.fixture
def lock(tmp_path):
    path = tmp_path / "cache/py311_cu128/op/lock"
    path.parent.mkdir(parents=True)
    path.touch()
    return path


@contextmanager
def sleeping(**options):
    with subprocess.Popen(["sleep", "60"], **options) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def pids(lock):
    found = build_locks.examine(lock)
    return [[one["pid"] for one in found[role]] for role in ("holders", "workers")]


def test_who_holds_it_and_who_works_beside_it(lock):
    assert pids(lock) == [[], []]
    descriptor = os.open(lock, os.O_RDONLY)
    with sleeping(stdin=descriptor) as holder, sleeping(cwd=lock.parent) as worker:
        os.close(descriptor)
        assert pids(lock) == [[holder], [worker]]


def test_a_cache_is_found_through_a_running_programs_environment(lock, tmp_path):
    def found():
        return str(lock) in [one["path"] for one in build_locks.find(Layout(str(tmp_path), getpass.getuser()))["locks"]]

    assert not found()
    with sleeping(env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}):
        assert eventually(found, 5)


def test_the_torch_that_built_there(lock, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.14.1+cu130'\n")
    (lock.parent / "build.ninja").write_text(f"cflags = -isystem {tmp_path}/torch/include -fPIC")
    assert build_locks.examine(lock)["built_by"] == "2.14.1+cu130"


def test_a_lock_that_was_taken_since_it_was_judged_stays(lock):
    with open(lock), pytest.raises(HostError, match="no longer certainly stale"):
        remove_if_stale(str(lock))
    assert lock.exists()


def test_nothing_is_removed_through_a_link(lock, tmp_path):
    (tmp_path / "swapped").symlink_to(lock.parent)
    with pytest.raises(HostError):
        remove_if_stale(str(tmp_path / "swapped/lock"))
    assert (lock.exists(), remove_if_stale(str(tmp_path / "gone/lock"))) == (True, False)


def found_in(cache):
    with sleeping(env={"TORCH_EXTENSIONS_DIR": str(cache)}):
        found = build_locks.find(Layout(str(cache), getpass.getuser()), 60)
    return {one["path"]: one for one in found["locks"] if one["path"].startswith(str(cache.parent))}


@pytest.fixture
def all_visible(monkeypatch):
    """A sandbox may hide a process even from root, and then no lock is certainly stale."""
    pids = build_locks.processes.pids
    lineage = build_locks.processes.lineage
    monkeypatch.setattr(build_locks.processes, "pids", lambda: [pid for pid in pids() if os.getpid() in lineage(pid)])


def plant(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_only_a_lock_in_a_build_folder_of_torch_can_be_removed(public, all_visible):
    cache = public / "lib"
    packages, alone, built = (plant(cache / name / "lock") for name in ("dpkg", "alone", "op"))
    written = plant(cache / "py311_cu128/db/lock", "4242")
    plant(cache / "dpkg/status")
    plant(cache / "op/build.ninja", "cflags = -DTORCH_EXTENSION_NAME=op")
    assert {path: one["in_build_folder"] for path, one in found_in(cache).items()} == {
        str(alone): False,
        str(built): True,
    }
    for path in (packages, alone, written):
        with pytest.raises(HostError, match="stays"):
            remove_if_stale(str(path))
    assert (remove_if_stale(str(built)), built.exists()) == (True, False)


def test_a_users_link_does_not_lead_into_a_closed_folder_but_may_lead_to_their_own(public, guest):
    closed, own = plant(public / "root/app/py311_cpu/db/lock"), plant(public / "scratch/py311_cpu/op/lock")
    (public / "root").chmod(0o700)
    for name, target in (("a", closed), ("b", own)):
        (public / name).symlink_to(target.parents[2])
        os.lchown(public / name, guest.pw_uid, guest.pw_gid)
    assert (list(found_in(public / "a")), list(found_in(public / "b"))) == ([], [str(own)])


def test_it_is_removed_with_no_more_rights_than_its_folders_owner_has(public, guest, all_visible):
    lock = plant(public / "torch_extensions/op/lock")
    os.chown(lock.parent, guest.pw_uid, guest.pw_gid)
    lock.parent.chmod(0o555)
    with pytest.raises(HostError, match="daemon: Permission denied"):
        remove_if_stale(str(lock))
    lock.parent.chmod(0o755)
    assert remove_if_stale(str(lock))


def test_no_file_beside_a_lock_and_no_number_of_locks_hides_another(tmp_path, monkeypatch):
    locks = [plant(tmp_path / f"cache/py311_cpu/op{number}/lock") for number in range(200)]
    os.mkfifo(locks[0].with_name("build.ninja"))
    os.truncate(plant(locks[1].with_name("build.ninja")), 1 << 40)
    scans, pids = [], build_locks.processes.pids
    monkeypatch.setattr(build_locks.processes, "pids", lambda: scans.append(1) or pids())
    assert (len(found_in(tmp_path / "cache")), len(scans)) == (200, 2)


def test_a_cache_of_endless_folders_is_named_and_costs_only_itself(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(build_locks, "MOST_FOLDERS", 20)
    for number in range(30):
        (tmp_path / f"torch_extensions/{number}").mkdir(parents=True)
    with sleeping(env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache"), "XDG_CACHE_HOME": str(tmp_path)}):
        found = build_locks.find(Layout(str(tmp_path), getpass.getuser()), 60)
    assert found["unsearched"][f"{tmp_path}/torch_extensions"] == "it has over 20 folders"
    assert str(lock) in [one["path"] for one in found["locks"]]
