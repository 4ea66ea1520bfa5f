"""Files of /proc that are empty or missing."""

import os
import resource
from pathlib import Path

from gpufleet.agent.core import processes
from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.probe import kernel
from gpufleet.agent.probe import snapshot as probe


def test_limits_are_read_and_those_of_an_ending_process_are_empty(monkeypatch):
    assert processes.limits_of(os.getpid())["files"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    monkeypatch.setattr(Path, "read_text", lambda _: "")
    assert [key for key, value in processes.limits_of(os.getpid()).items() if value] == ["files_open"]


def test_a_host_without_cpuinfo_has_a_cpu_type(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "open", lambda *_, **__: (tmp_path / "missing").open(), raising=False)
    assert probe._cpu_type() == digest_of([])
