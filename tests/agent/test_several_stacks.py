"""Pruning, records and restores on a host whose services have stacks of their own."""

import os
import shutil
import subprocess

from gpufleet.agent.actions import claim, release
from gpufleet.agent.core import fingerprint
from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.probe.stacks import other_stacks


def switch(host, *names):
    """Make current a release with those stacks, and none of the host's own."""
    with claim.holding(host.layout):
        ids = [host.add_stack(name).name for name in names]
    content = {"stack": None, "stacks": ids, "addresses": {}, "services": []}
    release.switch(host.layout, {"id": digest_of(content), **content}, {}, {}, [], "now")


def present(host):
    return sorted(path.name.rpartition("-")[0] for path in host.layout.stacks.iterdir())


def test_pruning_keeps_the_stacks_of_the_current_and_the_previous_release(host):
    for names in ("ab", "ac", "ad"):
        switch(host, *names)
    assert present(host) == ["a", "c", "d"]
    assert [name[0] for name in other_stacks(host.layout, deep=False, validating=False)] == ["a", "d"]


def test_a_stack_stays_while_a_program_runs_in_it(host):
    switch(host, "a", "b")
    program = host.add_stack("a") / "bin/python"
    shutil.copy(shutil.which("sleep"), program)
    os.utime(program, (0, 0))
    with subprocess.Popen(["sleep", "60"], executable=program) as daemon:
        try:
            switch(host, "c")
            switch(host, "d")
            assert present(host) == ["a", "c", "d"]
        finally:
            daemon.kill()
    switch(host, "e")
    assert present(host) == ["d", "e"]


def test_of_the_tools_stacks_that_no_release_has_only_the_newest_stays(host):
    switch(host, "a")
    older = host.add_stack("tools").rename(host.layout.stacks / f"tools-{'0' * 12}")
    for path in older.rglob("*"):
        os.utime(path, (1, 1))
    newer = host.add_stack("tools")
    switch(host, "b")
    assert (older.exists(), newer.exists()) == (False, True)


def test_a_damaged_record_of_a_services_stack_is_a_fault_of_the_release_that_uses_it(host):
    switch(host, "a", "b")
    switch(host, "a", "c")
    for name in "ab":
        (host.add_stack(name) / fingerprint.RECORD).write_text("{")
    assert host.faults() == ["stack", "previous release"]


def test_a_stack_of_conda_packages_is_known_by_its_programs(tmp_path):
    (tmp_path / "lib/python3.11/site-packages/unlisted-1.0.egg-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/haproxy").write_text("program")
    record = fingerprint.take(tmp_path, "3.11", ["haproxy"]) | {"python": "3.11"}
    assert fingerprint.compare(tmp_path, record, deep=True) == []
    (tmp_path / "bin/haproxy").unlink()
    assert fingerprint.compare(tmp_path, record, deep=False) == [
        {"package": None, "message": "bin/haproxy is missing or changed"}
    ]
