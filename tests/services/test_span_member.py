"""The launcher that ties a replica's hosts together, as real processes on loopback. The engine only has a worker."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpufleet.agent.actions import drain_engine
from gpufleet.agent.core.common import HostError
from gpufleet.services import spans
from tests.support import ROOT, eventually, free_ports, http_server

LAUNCHER = ROOT / "src/gpufleet/services/launchers" / spans.LAUNCHER
# Its other waits stay, or a busy machine would miss a member's last word.
HASTY = f"""
import runpy, sys
main = runpy.run_path({str(LAUNCHER)!r})["main"]
main.__globals__.update(SILENCE_SECONDS=8)
main()
"""


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


class Span:
    def __init__(self, folder):
        self.folder, self.members = folder, {}
        self.urls = [f"http://127.0.0.1:{port}" for port in free_ports(3)]

    def start(self, *ranks, settings="same", **more):
        for rank in ranks:
            members = [{"host": f"h{number}", "url": url} for number, url in enumerate(self.urls)]
            file = self.folder / f"{rank}.json"
            file.write_text(json.dumps({"settings": settings, "rank": rank, "members": members} | more))
            engine = ["sh", "-c", f"sleep 120 & echo $$ $! >{rank}.pids; wait"]
            with open(self.folder / f"{rank}.log", "a") as log:
                command = [sys.executable, "-c", HASTY, file, *engine]
                self.members[rank] = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def pids(self, *ranks):
        files = (self.folder / f"{rank}.pids" for rank in ranks or range(3))
        return [int(pid) for file in files if file.exists() for pid in file.read_text().split() if is_alive(pid)]

    def running(self):
        eventually(lambda: len(self.pids()) == 6)
        return self.pids()

    def says(self, rank, text):
        eventually(lambda: text in (self.folder / f"{rank}.log").read_text())


@pytest.fixture
def span(tmp_path):
    found = Span(tmp_path)
    yield found
    for member in found.members.values():
        member.kill()
        member.wait()
    for pid in found.pids():
        os.kill(pid, signal.SIGKILL)


def test_the_head_starts_only_with_all_its_followers_and_only_of_its_own_deploy(span):
    span.start(0, 1)
    span.says(0, "waiting for the other hosts: h2 does not answer")
    span.start(2, settings="other")
    span.says(0, "h2 has other settings")
    assert span.pids(0, 2) == []
    span.members[2].terminate()
    span.members[2].wait(60)
    span.start(2)
    span.running()


@pytest.mark.parametrize("rank", [0, 2])
def test_when_one_is_stopped_all_engines_end_and_they_start_anew_when_it_is_back(span, rank):
    span.start(0, 1, 2)
    before = span.running()
    span.members[rank].terminate()
    assert span.members[rank].wait(60) == 0
    eventually(lambda: not any(map(is_alive, before)))
    span.start(rank)
    span.running()
    assert [member.poll() for member in span.members.values()] == [None] * 3


@pytest.mark.parametrize("rank", [0, 2])
def test_when_an_engine_is_killed_all_exit_and_name_its_host_and_no_worker_is_left(span, rank):
    span.start(0, 1, 2)
    span.running()
    os.kill(span.pids(rank)[0], signal.SIGKILL)
    for number, member in span.members.items():
        assert member.wait(60) == 1
        span.says(number, f"the engine on h{rank} exited with status -9")
    assert span.pids() == []


def test_a_frozen_member_takes_the_others_down_until_it_thaws(span):
    span.start(0, 1, 2)
    before = span.running()
    span.members[2].send_signal(signal.SIGSTOP)
    span.says(0, "stopping the engine, since h2 does not answer")
    eventually(lambda: not span.pids(0))
    span.members[2].send_signal(signal.SIGCONT)
    eventually(lambda: not any(map(is_alive, before)))
    span.running()


def test_a_follower_is_drained_by_the_heads_load_without_its_key(span):
    load = {"now": 2}

    def engine(request):
        if request.headers["Authorization"] != "Bearer secret":
            return 401, b""
        return 200, f"process_open_fds 9\ne:running{{a='b'}} {load['now']}\ne:tokens {time.time()}\n".encode()

    def drain(timeout):
        return drain_engine.drain(span.urls[0], spans.STATE_PAGE, [200], ["e:running"], None, timeout)

    (span.folder / "key").write_text("secret\n")
    with http_server(engine) as url:
        span.start(0, load={"url": f"{url}/metrics", "key_file": str(span.folder / "key"), "gauges": ["e:running"]})
        span.says(0, "waiting")
        with pytest.raises(HostError, match="it still has requests"):
            drain(1)
        load["now"] = 0
        assert drain(10) == {}
    load["now"] = 2
    assert drain(10) == {}  # an engine that is gone has none
