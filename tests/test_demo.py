"""The README's quick start, in a fresh copy of the clone, without root and so under supervisord."""

import json
import os
import pwd
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from gpufleet.agent.core import processes
from tests.support import ROOT, eventually, free_ports, having, require, run

pytestmark = pytest.mark.stack

# Not nobody, as whom other tests run programs meanwhile.
USER = "games"
AWKWARD = "a b \"c\" 'd' $HOME %(here)s \\ ; # é\nnext"
ON_FREE_PORTS = """
host = demo[0][1]
host["fastchat_controller"]["port"], host["fastchat_api"]["port"] = {ports[0]}, {ports[1]}
host["fastchat_workers"][0]["port"], host["torchserve"][0]["port"] = {ports[2]}, {ports[3]}
host["fastchat_controller"]["env"] = {{"NOTE": {note!r}}}
"""


class Demo:
    def __init__(self, folder):
        # Deep enough that a socket's path in it is longer than the kernel allows.
        self.clone = folder / ("deep" * 15) / "gpufleet"
        self.outside = folder / "outside"
        self.prefix = self.clone / ".gpufleet"
        shutil.copytree(ROOT, self.clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "bundle", "tests"))
        self.outside.mkdir()
        with open(self.clone / "inventory/gpu.py", "a") as inventory:
            inventory.write(ON_FREE_PORTS.format(ports=free_ports(4), note=AWKWARD))
        self.env = {"HOME": str(self.outside), "TMPDIR": str(self.outside), "PYTHON": sys.executable}
        self.account = {}
        if os.geteuid() == 0:
            user = pwd.getpwnam(USER)
            self.account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            self.env["PYTHON"] = "/usr/bin/python3"  # root's own may be in its home
            run("chown", "-R", f"{user.pw_uid}:{user.pw_gid}", folder)
            usable = self.sh("$PYTHON -c 'import ensurepip, tomllib'", status=None).returncode == 0
            require(usable, "/usr/bin/python3 of 3.11 or newer, with venv, to run the demo without root")

    def sh(self, command, timeout=300, **options):
        return run("sh", "-c", command, cwd=self.clone, env=self.env, timeout=timeout, **self.account, **options)

    def processes(self, word=""):
        def command(pid):
            return " ".join(processes._words(pid, "cmdline") or [])

        return [pid for pid in processes.pids() if str(self.prefix) in command(pid) and word in command(pid)]

    def states(self):
        services = json.loads(self.sh("./run status --format json", status=None).stdout)["hosts"]["@local"]["services"]
        return {service["state"] for service in services}


@pytest.fixture(scope="module")
def demo():
    with tempfile.TemporaryDirectory(prefix="gpufleet-demo-", dir="/var/tmp") as folder:
        started = Demo(Path(folder))
        try:
            started.output = started.sh("./run demo", timeout=3600)
            yield started
        finally:
            started.sh("./run down", status=None)


def test_it_says_what_it_will_download_and_shows_progress(demo):
    assert "will download 3.8 GB of packages" in demo.output.stdout
    assert "will download the model HuggingFaceTB/SmolLM2-135M-Instruct" in demo.output.stdout
    for part in ("442 MB", "3.3 GB"):  # the tools, then the Python packages
        assert f"downloaded {part} of {part}" in demo.output.stderr


def test_the_printed_curl_lines_work(demo):
    require(shutil.which("curl"), "curl")
    chat, predict = (line for line in demo.output.stdout.splitlines() if line.startswith("  curl"))
    events = [line.removeprefix("data: ") for line in demo.sh(chat).stdout.splitlines() if line]
    assert events[-1] == "[DONE]"
    assert "Paris" in "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events[:-1])
    assert json.loads(demo.sh(predict).stdout)["label"] == "POSITIVE"


def test_the_typed_commands_work_here_and_restart_nothing(demo):
    before = demo.processes()
    demo.sh(". .venv/bin/activate && pyinfra inventory/gpu.py deploys/serve.py && invoke validate --strict", input="\n")
    assert demo.processes() == before


def test_text_stays_text_under_supervisord(demo):
    (controller,) = demo.processes("start_fastchat.py controller")
    assert processes.environment_of(controller)["NOTE"] == AWKWARD


def test_a_killed_torchserve_comes_back_and_leaves_no_orphan(demo):
    before = demo.processes("ModelServer") + demo.processes("model_service_worker")
    os.kill(before[0], signal.SIGKILL)

    def findings():
        return json.loads(demo.sh("./run validate --format json", status=None).stdout)["findings"]

    eventually(lambda: not set(before) & set(demo.processes()) and not having("fail", findings()))
    assert having("warn", findings()) == {("@local", "service.running")}


def test_logs_are_rotated(demo):
    (controller,) = demo.processes("start_fastchat.py controller")
    with open(f"/proc/{controller}/fd/1", "w") as output:
        output.writelines(f"{number} {'.' * 1000}\n" for number in range(25_000))
    eventually((demo.prefix / "logs/fastchat-controller.log.1").exists)
    assert "24999 ..." in demo.sh("./run logs --service fastchat-controller").stdout


def test_down_stops_it_all_and_a_deploy_brings_it_back(demo):
    demo.sh("./run down")
    assert (demo.processes(), demo.states()) == ([], {"stopped"})
    assert "building" not in demo.sh("./run deploy").text
    assert demo.states() == {"running"}


def test_remove_leaves_nothing_and_nothing_was_written_elsewhere(demo):
    demo.sh(".venv/bin/pyinfra -y inventory/gpu.py deploys/remove.py")
    assert (demo.processes(), demo.prefix.exists(), list(demo.outside.iterdir())) == ([], False, [])
    if demo.account:
        assert (
            run(
                "find", "/tmp", "/dev/shm", "-user", USER, "-newer", demo.clone / "inventory/gpu.py", status=None
            ).stdout
            == ""
        )
