"""Against real processes."""

import getpass
import os
import subprocess
from contextlib import contextmanager

import pytest

from gpufleet.agent import build_locks
from gpufleet.agent.common import Failure
from gpufleet.agent.layout import Layout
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
    with open(lock), pytest.raises(Failure, match="no longer certainly stale"):
        build_locks.remove_if_stale(str(lock))
    assert lock.exists()


def test_nothing_is_removed_through_a_link(lock, tmp_path):
    (tmp_path / "swapped").symlink_to(lock.parent)
    with pytest.raises(Failure):
        build_locks.remove_if_stale(str(tmp_path / "swapped/lock"))
    assert (lock.exists(), build_locks.remove_if_stale(str(tmp_path / "gone/lock"))) == (True, False)
