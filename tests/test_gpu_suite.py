"""`./run test --gpu` without a GPU: on the simulated driver, with CPU devices behind torch's CUDA."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpufleet.agent.core import processes
from tests.checks.test_machines import machine as machine
from tests.fakes import bare
from tests.gpu import record, smi
from tests.lab.gpus import MACHINES, build_cuda, build_driver, on_gpu
from tests.lab.store import Store
from tests.support import BIN, ROOT, require, run

STAND_INS = ROOT / "tests/gpu/stand_ins"
# As a rented container: no network, and a Python that cannot be changed.
CONTAINER = """
ip link set lo up && mount -t tmpfs -o mode=755 none /opt && mkdir /opt/gpufleet &&
mount --bind -o ro "$0" /opt/gpufleet && exec "$@"
"""


class Rehearsal:
    def __init__(self, folder):
        self.folder, self.results = folder, folder / "results"
        folder.chmod(0o755)  # root runs the trials as nobody
        shutil.copytree(STAND_INS, folder, dirs_exist_ok=True)
        build_driver(folder)
        build_cuda(folder)
        self.gpus = folder / "gpus.txt"
        self.env = {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(folder),
            "PYTHONPATH": str(folder),
            "SIMNVML_FILE": str(self.gpus),
            "CUDA_HOME": "",
        }

    def run(self, *command, only="", env=None, **options):
        """The outcome of each test, by its name."""
        env = self.env | {"PYTEST_ADDOPTS": f"--on-cpus -k '{only}'"} | (env or {})
        self.text = run(*command, "--output", self.results, env=env, timeout=1500, **options).text
        cases = ElementTree.parse(self.results / "results.xml").iter("testcase")
        return {one.get("name"): next((part.tag for part in one if part.tag != "properties"), "pass") for one in cases}


@pytest.fixture
def rehearsal():
    with tempfile.TemporaryDirectory() as folder:
        yield Rehearsal(Path(folder))


@pytest.fixture
def in_container():
    """The words before a command, and those that name a Python with torch in there."""
    require(os.geteuid() == 0, "root, for namespaces and the lab's store")
    store = Store()
    store.give_stack()
    (stack,) = (store.prefix / "stacks").glob("cu130-*")
    python = f"/opt/gpufleet/stacks/{stack.name}/bin/python"
    return ("unshare", "--net", "--mount", "sh", "-c", CONTAINER, store.prefix), ("test", "--gpu", "--python", python)


@pytest.mark.lab
@pytest.mark.stack
def test_every_test_passes_in_a_fresh_copy_without_a_network(rehearsal, in_container, tmp_path):
    clone, (enter, words) = tmp_path / "clone", in_container
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "bundle"))
    python = {"PYTHON": "/usr/bin/python3"}
    version = run(python["PYTHON"], "-c", "import sys; print(*sys.version_info[:2], sep='.')").stdout.strip()
    assert f"./run --wheels {version}," in run(clone / "run", "--offline", *words, env=python, status=2).stderr
    run(clone / "run", "--wheels", version, env={"PYTHON": sys.executable}, timeout=600)
    assert sum(path.stat().st_size for path in clone.rglob("*")) < 40 << 20

    outcomes = rehearsal.run(*enter, clone / "run", "--offline", *words, env=python)
    # lab/test_stacks.py runs that one, on the stack that it needs.
    assert [(name[:12], one) for name, one in outcomes.items() if one != "pass"] == [("test_a_bloom", "skipped")]
    assert len(outcomes) == sum(path.read_text().count("\ndef test_") for path in ROOT.glob("tests/gpu/test_*.py"))
    assert "built, loaded and ran an extension; " in rehearsal.text
    assert "fused_adam: within " in rehearsal.text
    assert "simulated GPUs, so these are no rates of hardware" in rehearsal.text
    assert "an all-reduce of GPU 0,1 over NCCL gave the right sum" in (rehearsal.results / "validate.json").read_text()


@pytest.mark.lab
@pytest.mark.stack
@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "expected"), [("CONTAINER", ["skipped", "pass"]), ("CONTEXT_MIB", ["failure", "failure"])]
)
def test_hidden_pids_are_a_skip_and_a_short_estimate_a_failure(rehearsal, in_container, variable, expected):
    enter, words = in_container
    env = {f"CUDA_SIMULATED_{variable}": "1100"}
    outcomes = rehearsal.run(*enter, BIN / "gpufleet", *words, only="test_processes", env=env, status=None)
    assert list(outcomes.values()) == expected, rehearsal.text


def test_a_wrong_reading_and_a_python_without_torch_hide_nothing_else(rehearsal):
    rehearsal.gpus.write_text(rehearsal.gpus.read_text().replace("lanes 16 of", "lanes 8 of", 1))
    outcomes = rehearsal.run(BIN / "gpufleet", "test", "--gpu", "--python", sys.executable, status=1)
    assert [name for name, outcome in outcomes.items() if outcome == "pass"] == [
        "test_the_simulator_gives_back_what_is_written_of_this_machine",
        "test_a_service_starts_on_its_own_gpu_and_on_no_other",
    ]
    assert "GPU 0: pcie_lanes is (8, 16), and nvidia-smi says (16, 16)" in rehearsal.text
    assert "cannot use a GPU: ModuleNotFoundError: No module named 'torch'\n  fix: " in rehearsal.text


@pytest.mark.parametrize("name", MACHINES)
def test_what_is_written_of_a_machine_gives_its_readings_and_verdicts(machine, name):
    real = machine(MACHINES[name])
    again = machine(record.text_of(first := bare(**real.snapshot), "13.0"))
    assert [record.kept(gpu) for gpu in bare(**again.snapshot).driver.gpus] == list(map(record.kept, first.driver.gpus))
    assert (again.nvidia, again.said("pass", "warn", "fail")) == (real.nvidia, real.said("pass", "warn", "fail"))


def test_what_is_written_names_nobody(machine):
    lines = ("uuid GPU-513536b6-7d19", f"process {os.getpid()} 9 python", "process 4000001 700 /home/ada/ada-train")
    snapshot = bare(**machine(on_gpu(MACHINES["h100-sxm-cloud"], 0, *lines, "fabric 3 23")).snapshot)
    user, text = snapshot.driver.gpus[0].processes[0].user, record.text_of(snapshot)
    assert [word for word in ("513536b6", "ada", user, "4000001") if word in text] == []
    assert re.findall(r"(?m)^  (?:fabric|process \d+) (.*)", text) == ["3 999 0", "9 program", "700 program"]


HANGS = """
import subprocess, time, pytest

@pytest.mark.seconds(2)
def test_after(): time.sleep(0.1)

@pytest.mark.seconds(1)
def test_hangs(): subprocess.run(["sh", "-c", "setsid sleep 600 & echo $! >{pid}; wait"], capture_output=True)
"""


def test_a_test_that_hangs_is_ended_with_its_processes_and_the_next_one_runs(rehearsal):
    pid, file = rehearsal.folder / "pid", rehearsal.folder / "test_hangs.py"
    file.write_text(HANGS.format(pid=str(pid)))
    words = ("-p", "tests.gpu.conftest", "-c", ROOT / "pyproject.toml", f"--junitxml={rehearsal.results}/results.xml")
    outcomes = rehearsal.run(sys.executable, "-m", "pytest", *words, file, cwd=ROOT, status=1)
    assert list(outcomes.items()) == [("test_hangs", "failure"), ("test_after", "pass")]
    assert "not finished after 3 s" in rehearsal.text
    assert processes.start_of(int(pid.read_text())) is None


def test_without_a_gpu_it_says_so(rehearsal):
    rehearsal.gpus.write_text("driver 590.48.01\ninit_error 9\n")
    done = run(BIN / "gpufleet", "test", "--gpu", "--output", rehearsal.results, env=rehearsal.env, status=1)
    assert done.text.startswith("gpufleet: there is no GPU to test: the NVIDIA driver does not start: ")
    assert len(done.text.splitlines()) == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((BIN / "gpufleet", "test", "--gpu", "--python", "/absent"), "there is no program /absent"),
        ((BIN / "gpufleet", "test", "--gpu", "--output", "/dev/null/x"), "cannot make /dev/null/x"),
        ((BIN / "gpufleet", "test", "--gpu", "--slow"), "Leave out --quick and --slow"),
        ((BIN / "gpufleet", "test", "--python", "python3"), "Add --gpu"),
        ((ROOT / "run", "--wheels", "3.8"), "3.11 or newer: ./run --wheels 3.12"),
        ((ROOT / "run", "--offline", "deploy"), "only for test --gpu"),
    ],
)
def test_bad_usage_exits_2(words, expected):
    assert expected in run(*words, status=2).stderr


def test_older_drivers_tags_are_read_and_what_they_lack_is_no_value():
    """A T4 under driver 515, after telegraf's recording. Its slowdown and its error are planted."""
    (gpu,) = smi.parse("""<nvidia_smi_log><gpu>
        <fb_memory_usage><total>15360 MiB</total><used>Insufficient Permissions</used></fb_memory_usage>
        <clocks_throttle_reasons>
          <clocks_throttle_reason_hw_slowdown>Active</clocks_throttle_reason_hw_slowdown>
        </clocks_throttle_reasons>
        <ecc_errors>
          <volatile><sram_correctable>5</sram_correctable><dram_uncorrectable>1</dram_uncorrectable></volatile>
        </ecc_errors>
        <retired_pages><pending_retirement>No</pending_retirement></retired_pages>
        <remapped_rows>N/A</remapped_rows>
        <processes>
          <process_info><pid>675</pid><type>G</type><used_memory>22 MiB</used_memory></process_info>
          <process_info><pid>5762</pid><type>C</type><used_memory>1005 MiB</used_memory></process_info>
        </processes>
    </gpu></nvidia_smi_log>""")["gpus"]
    assert {name: value for name, value in gpu.items() if value is not None} == {
        "total_mib": 15360,
        "mig": False,
        "slowdowns": 8,
        "ecc_errors": 1,
        "retirement_pending": False,
        "processes": {5762: 1005},
    }
