"""What starts torch: the trials of --deep, and users' own jobs through the deepspeed launcher."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from tests.support import ROOT, require

pytestmark = [pytest.mark.lab, pytest.mark.stack]

RUN = "/opt/gpufleet/current/run"
COLLECTIVE = ("--deep", "--only", "network.collective")
JOB = """\
import os, torch, torch.distributed as distributed
distributed.init_process_group("gloo")
total = torch.tensor([distributed.get_rank() + 1])
distributed.all_reduce(total)
print("the sum is", int(total), "with", os.environ["TORCH_EXTENSIONS_DIR"])
# Or gloo's thread may drop the tensor while Python exits. It then asks for the GIL, is ended, and aborts the process.
distributed.destroy_process_group()
"""


def test_an_all_reduce_gives_the_right_sum(fleet):
    expected = "pass: an all-reduce of 3 hosts over gloo gave the right sum\n"
    assert fleet.outcomes(*COLLECTIVE) == {(host, "network.collective"): expected for host in fleet.hosts}


def test_a_cut_link_is_named(fleet):
    with fleet.two.dropping(f"ip saddr {fleet.one.address}"):
        finding = fleet.the_failure("two", "network.collective", *COLLECTIVE, "--timeout", "10")
    assert "the link between two and one is broken" in finding["message"]
    assert [
        host.sh("pgrep -f 'init_process_grou[p]'; ls /tmp | grep gpufleet; true") for host in fleet.hosts.values()
    ] == [""] * 3


@pytest.fixture
def hostfile(fleet):
    text = fleet.invoke("hostfile", "--limit", "one,two").stdout
    assert text == f"{fleet.one.address} slots=1\n{fleet.two.address} slots=1\n"
    for host in (fleet.one, fleet.two):
        host.write("/root/hostfile", text)
        host.write("/root/job.py", JOB)


def test_a_users_own_deepspeed_job_runs_on_two_hosts(fleet, hostfile):
    def launch(rank, host):
        options = f"--hostfile hostfile --no_ssh --node_rank {rank} --master_addr {fleet.one.address}"
        return host.sh(f"{RUN} deepspeed {options} job.py")

    with ThreadPoolExecutor() as pool:
        for output in pool.map(launch, (0, 1), (fleet.one, fleet.two)):
            assert "the sum is 3 with /root/.cache/torch_extensions/cu130-" in output


def test_one_host_launches_the_job_on_the_others_with_pdsh(fleet, hostfile):
    require(shutil.which("pdsh"), "pdsh")
    for name in ("id_ed25519", "known_hosts"):
        fleet.one.write(f"/root/.ssh/{name}", (fleet.one.folder / name).read_text())
    output = fleet.one.sh(f"chmod -R go= .ssh && {RUN} deepspeed --hostfile hostfile job.py")
    assert output.count("the sum is 3 with /root/.cache/torch_extensions/cu130-") == 2


GPUS = (ROOT / "src/gpufleet/agent/scripts/gpus.py").read_text()
# Stands in for a GPU that flips a bit, or a bus that loses a copy.
SPOILING = """
import json, torch
class Spoil(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.__name__ in ("matmul", "copy_") and result.dtype != torch.float64:
            result.view(-1)[5] = float("nan") if result.is_floating_point() else 0
        return result
def both():
    return [main("product", ["cpu"])["faults"], main("copy", ["cpu", "cpu", "cpu"])["faults"]]
sound = both()
with Spoil():
    print(json.dumps([sound, both()]))
"""


def test_the_code_for_gpus_tells_right_from_wrong_on_cpu_devices(fleet):
    sound, (products, copies) = json.loads(fleet.one.sh(f"{RUN} python -", input=GPUS + SPOILING))
    assert sound == [[], []]
    assert products == [{"places": [0], "fault": "1 of 1048576 entries of a matrix product are wrong"}]
    assert [tuple(fault["places"]) for fault in copies] == list(permutations(range(3), 2))


@pytest.mark.slow
def test_the_services_user_builds_an_extension_and_leaves_nothing(fleet):
    said = fleet.outcomes("--deep", "--limit", "one", "--only", "extensions.build")["one", "extensions.build"]
    assert said.startswith("pass: gpufleet built, loaded and ran an extension; cpu_adam is within")
    assert fleet.one.sh("ls /tmp | grep gpufleet; true") == ""


def test_what_a_good_build_of_torch_2_14_leaves_is_not_flagged(fleet):
    build = "from torch.utils.cpp_extension import load; load('tiny', ['/tmp/tiny.cpp'], is_python_module=False)"
    fleet.one.sh(f'touch /tmp/tiny.cpp && cd / && sudo -u ops {RUN} python -c "{build}"')
    said = fleet.outcomes("--limit", "one", "--only", "extensions.locks")["one", "extensions.locks"]
    fleet.one.sh("rm -r /home/ops/.cache/torch_extensions")
    assert said.endswith("/tiny/lock is left over, which is harmless from torch 2.14 on\n")
