"""Through the real probe and the real TorchServe, on a simulated driver. No CUDA code runs here."""

import copy
import json
from base64 import b64encode

import pytest

from tests.lab.fleet import BRIEF_JVM, ONE_THREAD, SMOLLM, write_echo_archive
from tests.lab.gpus import EIGHT_A100S, NEW_DRIVER, machine, on_gpu, simulate, uuid, without_gpu
from tests.lab.hosts import lab
from tests.lab.operator import BUILD_SECONDS, Operator
from tests.support import eventually, free_ports, having, header

pytestmark = [pytest.mark.lab, pytest.mark.stack]

# It works out the physical GPU as CUDA would: an ordinal counts within CUDA_VISIBLE_DEVICES, if that is set.
REPORTING_HANDLER = """\
import json, os

def handle(requests, context):
    ordinal = int(os.environ.get("LOCAL_RANK", context.system_properties["gpu_id"]))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    gpu = int(visible.split(",")[ordinal]) if visible else ordinal
    seat = {"model": context.model_name, "pid": os.getpid(), "gpu": gpu}
    if not requests:
        with open(f"/tmp/seat-{os.getpid()}", "w") as file:
            print(json.dumps(seat), file=file)
    return requests and [seat for _ in requests]
"""
HUB = """\
import sys
from http.server import HTTPServer, SimpleHTTPRequestHandler as Files

class Hub(Files):
    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", self.path.rpartition("/")[2])
        super().end_headers()

HTTPServer(("127.0.0.1", int(sys.argv[1])), Hub).serve_forever()
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, store):
    """One host, which has cu130 for its CPU."""
    with lab(1) as (host,):
        site = Operator(tmp_path_factory.mktemp("gpus"))
        site.one = host
        site.pids = lambda: host.sh("systemctl show --property=Id,MainPID 'gpufleet-*'")
        store.give_stack(host)
        site.entry = host.ssh_data() | {"device": "cpu", "bundle": str(store.bundle)}
        worker = {"fastchat_controller": {}, "fastchat_workers": [{"name": "w1", **SMOLLM}]}
        site.workspace.write({"one": site.entry | worker})
        site.pyinfra("stack", "-y")
        site.entry |= worker
        yield site


@pytest.fixture(scope="module")
def inventory(fleet):
    return {"one": fleet.entry | {"device": "cuda"}}


@pytest.mark.parametrize(
    ("hardware", "stack"),
    [
        (machine("580.95.05", "H100"), "cu130"),
        (machine("580.95.05", "V100"), "cu128"),
        (machine("550.54.15", "RTX 4090"), "cu128"),
        (EIGHT_A100S, "cu117"),
    ],
    ids=["H100", "V100", "4090", "A100"],
)
def test_a_new_host_gets_the_newest_stack_that_suits(fleet, inventory, hardware, stack):
    simulate(fleet.one, hardware)
    fleet.workspace.write({"new": fleet.one.ssh_data() | {"prefix": "/opt/new"}})
    host = fleet.workspace.json("plan")["hosts"]["new"]
    assert (host["stack"], {stack, *host["passed_over"]}) == (stack, {"cu117", "cu128", "cu130"})


def test_a_host_is_not_moved_to_another_stack_unasked(fleet, inventory):
    simulate(fleet.one, EIGHT_A100S)
    fleet.workspace.write(inventory)
    refusal = fleet.pyinfra("serve", "-y", "--limit", "one", status=1).text
    assert "cu130 needs driver 580 or newer, and the host has 515.105.01" in refusal
    assert '"stack": "cu117"' in refusal
    assert fleet.pids() == ""
    assert ("one", "driver.version") in having("fail", fleet.validate())


def test_a_bundled_model_is_sized_before_it_is_sent(fleet, inventory):
    simulate(fleet.one, on_gpu(NEW_DRIVER, 0, "used_mib 40000"))
    fleet.workspace.write(inventory | {"one": inventory["one"] | {"models_dir": "/opt/no-models-yet"}})
    host = fleet.workspace.json("plan", "--limit", "one")["hosts"]["one"]
    assert host["services"][1]["gpus"] == [3]
    assert "w1 needs about 1.3 GiB on GPU 3 (weights 0.3 GiB, KV cache 0.1 GiB" in host["notes"][0]["message"]


@pytest.fixture(scope="module")
def seats(fleet, inventory, store, pytestconfig):
    """One instance with an ordinary model, and one with an ordinary and a parallel model. Both have GPUs 3-7."""
    simulate(fleet.one, NEW_DRIVER)
    if not pytestconfig.getoption("--slow"):  # or the deploy installs it, which takes minutes
        store.add_stack_for_gpus(fleet.one)
    fleet.one.sh("install -m 660 -g video /dev/null /dev/nvidiactl")
    models = fleet.workspace.path / "models"
    (models / "report.py").write_text(REPORTING_HANDLER)
    write_echo_archive(models / "tp.mar", REPORTING_HANDLER, "parallelType: tp\ntorchrun:\n  nproc-per-node: 2\n")
    ordinary, common = (
        {"handler": "models/report.py", "sample": "x"},
        {"gpus": "3-7", "share_gpus": True, "env": ONE_THREAD | BRIEF_JVM},
    )
    mixed = {"beside": ordinary | {"gpus": [6, 7]}, "parallel": {"archive": "models/tp.mar", "sample": "x"}}
    instances = [{"name": "plain", "models": {"ordinary": ordinary}}, {"name": "mixed", "models": mixed}]
    inventory["one"] |= {"device": "cuda", "deepspeed_ops": [], "fastchat_workers": [], "fastchat_controller": None}
    inventory["one"]["torchserve"] = [instance | common for instance in instances]
    fleet.workspace.write(inventory)
    fleet.pyinfra("serve", "-y", "--limit", "one", timeout=BUILD_SECONDS)
    return [json.loads(line) for line in fleet.one.sh("cat /tmp/seat-*").splitlines()]


def as_the_driver_sees(seats):
    text = NEW_DRIVER
    for seat in seats:
        text = on_gpu(text, seat["gpu"], f"process {seat['pid']} 9000 python", "used_mib 30000")
    return text


def test_no_torchserve_worker_of_either_kind_lands_on_a_full_gpu(seats):
    gpus = {
        model: sorted(seat["gpu"] for seat in seats if seat["model"] == model)
        for model in ("ordinary", "beside", "parallel")
    }
    assert gpus == {"ordinary": [3, 4, 5, 6, 7], "beside": [6, 7], "parallel": [3, 4, 5, 6]}


def test_the_services_user_joins_the_group_that_may_open_the_gpus(fleet, seats):
    assert "video" in fleet.one.sh(f"ps -o supgrp= -p {seats[0]['pid']}")


def test_validate_finds_each_worker_by_pid(fleet, seats):
    simulate(fleet.one, as_the_driver_sees(seats))
    found = fleet.outcomes("--limit", "one", "--strict")
    assert not [text for text in found.values() if any(bad in text for bad in ("fail: ", "warn: ", "unknown: "))]
    assert all(f"pid {seat['pid']} is on GPU {seat['gpu']}" in found["one", "gpu.ids"] for seat in seats)
    assert [found["one", check][:4] for check in ("driver.version", "gpu.arch", "gpu.memory")] == ["pass"] * 3


def test_a_worker_on_another_gpu_is_named(fleet, seats):
    stray = next(seat for seat in seats if seat["model"] == "parallel")
    simulate(fleet.one, as_the_driver_sees([*seats, stray | {"gpu": 1}]))
    message = fleet.the_failure("one", "gpu.ids", "--limit", "one")["message"]
    assert message == f"mixed has GPU 3,4,5,6,7, but pid {stray['pid']} is on GPU 1 ({uuid(1)})"


def test_its_own_memory_does_not_move_a_service(fleet, inventory, seats):
    simulate(fleet.one, as_the_driver_sees(seats))
    inventory = copy.deepcopy(inventory)
    plain = inventory["one"]["torchserve"][0]
    del plain["gpus"]
    plain["gpu_count"] = 5
    fleet.workspace.write(inventory)
    assert fleet.workspace.json("plan", "--limit", "one")["hosts"]["one"]["changes"] == []


def test_a_refusal_shows_who_holds_the_gpus(fleet, inventory, seats):
    simulate(fleet.one, as_the_driver_sees(seats))
    late = {"name": "late", "models": {"m": {"handler": "models/report.py"}}}
    fleet.workspace.write(
        inventory | {"one": inventory["one"] | {"torchserve": [*inventory["one"]["torchserve"], late]}}
    )
    text = fleet.invoke("plan", "--limit", "one", status=1).stdout
    assert "GPU 0: NVIDIA A100-SXM4-40GB, 39731 of 40960 MiB used, held by python3 (pid 4100000)" in text
    assert all(f"(pid {seat['pid']})" in text for seat in seats)


def test_after_a_reboot_without_gpu_0_the_services_wait_for_cuda_and_keep_their_gpus(fleet, inventory, seats):
    host, left = fleet.one, without_gpu(NEW_DRIVER, 0)
    simulate(host, left + "cuda_error 802\n")
    host.sh("rm /tmp/seat-*")
    host.reboot()
    eventually(lambda: "Fabric Manager has not registered" in host.sh("journalctl -b -u gpufleet-plain"))
    assert "nvidia-fabricmanager.service" in host.sh("systemctl show --property After gpufleet-mixed")
    assert host.sh("pgrep java; true") == ""

    simulate(host, left)
    eventually(lambda: len(host.sh("cat /tmp/seat-* 2>/dev/null; true").splitlines()) >= len(seats), 300)
    now = [json.loads(line) for line in host.sh("cat /tmp/seat-*").splitlines()]
    assert sorted((one["model"], one["gpu"] + 1) for one in now) == sorted((one["model"], one["gpu"]) for one in seats)
    fleet.workspace.write(inventory)
    assert "is now GPU 2" in fleet.invoke("plan", "--limit", "one", status=1).stdout
    simulate(host, NEW_DRIVER)


def test_a_model_that_only_the_host_can_size_is_refused_before_a_service_is_touched(fleet, inventory, seats):
    files = {"config.json": b'{"model_type": "llama"}', "model.safetensors": header(a=("F16", 70 * 10**9, 2)) + b"00"}
    listing = {"id": "org/large", "sha": "0" * 40, "siblings": [{"rfilename": name} for name in files]}
    for name, content in files.items():
        fleet.one.sh(f"mkdir -p /srv/hub/org/large/resolve/{'0' * 40}")
        fleet.one.sh(f"base64 -d > /srv/hub/org/large/resolve/{'0' * 40}/{name}", input=b64encode(content).decode())
    for revision in ("main", listing["sha"]):
        fleet.one.write(f"/srv/hub/api/models/org/large/revision/{revision}", json.dumps(listing))
    fleet.one.write("/srv/hub.py", HUB)
    (port,) = free_ports(1)  # on this machine, nothing answers there
    fleet.one.sh(f"systemd-run --quiet --unit hub --working-directory /srv/hub python3 /srv/hub.py {port}")
    worker = {"name": "large", "model": "org/large", "gpus": [7], "share_gpus": True}
    host = inventory["one"] | {"bundle": None, "download_env": {"HF_ENDPOINT": f"http://127.0.0.1:{port}"}}
    fleet.workspace.write(inventory | {"one": host | {"fastchat_controller": {}, "fastchat_workers": [worker]}})
    before = fleet.pids()
    log = fleet.pyinfra("serve", "-y", "--limit", "one", status=1).text
    fleet.one.sh("systemctl stop hub")
    assert "org/large is in place" in log
    assert "large needs about 131.4 GiB on GPU 7" in log
    assert fleet.pids() == before
