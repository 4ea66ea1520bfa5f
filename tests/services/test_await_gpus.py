"""A service's wait for its GPUs, on a stand-in libcuda."""

import json
import os
import subprocess
import sys

import pytest

from gpufleet.agent.core.disk import digest_of
from gpufleet.diagnosis import diagnose_text
from gpufleet.plan.release import AWAIT_GPUS, entries_without_wait
from tests.fakes import TORCHSERVE, WORKER, FakeFleet, driver, plan_of, workers
from tests.lab.gpus import MACHINES, build_cuda, on_all_gpus, on_gpu, uuid, without_gpu
from tests.support import ROOT

HGX = MACHINES["h100-hgx"]
LAUNCHER = ROOT / "src/gpufleet/services/launchers" / AWAIT_GPUS
PROGRAM = "import json, os, sys; print(json.dumps([os.getpid(), sys.argv[1:], dict(os.environ)]))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build_cuda(path := tmp_path_factory.mktemp("cuda"))
    return path


def become(folder, text):
    (folder / "next.txt").write_text(text)
    (folder / "next.txt").replace(folder / "gpus.txt")


def start(folder, text, *options, gpus=(3, 1), seconds=60, cuda=13, **env):
    become(folder, text)
    wait = ["--seconds", str(seconds), "--cuda", str(cuda), "--gpus", ",".join(map(uuid, gpus)), *options]
    env = os.environ | {"LD_LIBRARY_PATH": str(folder), "SIMNVML_FILE": str(folder / "gpus.txt")} | env
    command = [sys.executable, LAUNCHER, *wait, "--", sys.executable, "-c", PROGRAM, "--gpus", "--"]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def started(process):
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
    pid, arguments, env = json.loads(output.splitlines()[-1])
    assert (pid, arguments) == (process.pid, ["--gpus", "--"])
    return env


def test_it_waits_for_a_fabric_that_comes_up_late(folder):
    process = start(folder, on_all_gpus(HGX, "fabric 2 0"))
    assert "starting, once CUDA does: cuInit gives CUDA error 802" in process.stdout.readline()
    assert process.poll() is None
    become(folder, HGX)
    started(process)


@pytest.mark.parametrize(
    ("text", "options", "words", "check"),
    [
        (on_all_gpus(HGX, "fabric 2 0"), {}, "Fabric Manager has not registered", "driver.fabric-manager"),
        (HGX + "cuda_error 803\n", {}, "do not match its kernel module", "driver.libraries"),
        (HGX + "init_error 9\n", {}, "no CUDA-capable device", "gpu.count"),
        (without_gpu(HGX, 3), {}, f"its GPU {uuid(3)} is not among", "gpu.count"),
        (on_gpu(HGX, 1, "lost 1"), {}, f"its GPU {uuid(1)} is not among", "gpu.count"),
        (HGX, {"cuda": 14}, "it has CUDA 13, and the stack needs 14", "driver.version"),
    ],
    ids=["fabric", "mismatch", "no module", "first gone", "second lost", "old driver"],
)
def test_it_ends_with_the_cause_and_starts_nothing(folder, text, options, words, check):
    process = start(folder, text, seconds=1, **options)
    (line,) = process.communicate(timeout=60)[0].splitlines()
    assert (process.returncode, words in line) == (1, True), line
    assert [cause.check for cause in diagnose_text(line).causes] == [check]


def test_a_cuinit_that_hangs_has_a_deadline(folder):
    process = start(folder, HGX + "init_seconds 600\n", seconds=1)
    assert "cuInit does not return" in process.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("text", "now"),
    [
        (HGX, [3, 1]),
        (without_gpu(HGX, 0), [2, 0]),
        (on_gpu(HGX, 2, "lost 1"), [2, 1]),
        (on_gpu(HGX, 0, "mig 1"), [3, 1]),
        (on_gpu(HGX, 0, "fabric 3 23"), [3, 1]),
    ],
    ids=["all there", "0 gone", "2 lost", "0 in MIG mode", "0 not registered"],
)
def test_indexes_are_looked_up_at_each_start(folder, text, now):
    env = started(start(folder, text, "--ids", "3,1", CUDA_VISIBLE_DEVICES="3,1"))
    assert env["CUDA_VISIBLE_DEVICES"] == f"{now[0]},{now[1]}"
    assert json.loads(env["GPUFLEET_GPU_IDS"]) == {"3": now[0], "1": now[1]}


def test_uuids_are_passed_on_as_they_are(folder):
    assert started(start(folder, without_gpu(HGX, 0), CUDA_VISIBLE_DEVICES=uuid(3)))["CUDA_VISIBLE_DEVICES"] == uuid(3)


EVERY_KIND = workers({}) | {"torchserve": [TORCHSERVE], "mii": [WORKER | {"name": "m"}]}


@pytest.mark.parametrize("manager", ["systemd", "supervisor"])
def test_every_service_with_a_gpu_waits_and_no_other(manager):
    plan = plan_of(EVERY_KIND | {"service_manager": manager}, driver=driver([0] * 3))
    assert sum(bool(service.gpus) for service in plan.services) == 3
    for service, entry in zip(plan.services, plan.release["services"], strict=True):
        start = entry["files"].get("start.sh", entry["definition"])
        assert (AWAIT_GPUS in start, AWAIT_GPUS in entry["files"]) == (bool(service.gpus),) * 2
        assert ("--ids" in start) == (service.spec.kind in ("torchserve", "mii"))
        assert ("nvidia-fabricmanager" in start) == bool(service.gpus and manager == "systemd")


def test_services_from_before_the_wait_get_a_warning_and_the_next_deploy_restarts_them():
    fleet = FakeFleet({"h": EVERY_KIND}, driver=driver([0] * 3))
    snapshot = fleet.snapshots["h"]
    for seen in snapshot.services.values():
        seen.files.pop(AWAIT_GPUS, None)
    for entry in entries_without_wait(fleet.plan()["h"], "systemd"):
        assert "GPU-" not in entry["definition"]
        digest = digest_of([entry["definition"], entry["files"]])
        vars(snapshot.services[entry["name"]]).update({key: entry[key] for key in ("definition", "env")}, digest=digest)
    statuses = sorted(line[:4] for line in fleet.said("service.config").splitlines())
    assert (statuses, len(fleet.changes("h").starts)) == (["pass", "warn", "warn", "warn"], 3)
