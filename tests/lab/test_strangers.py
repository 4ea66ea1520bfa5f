"""Hosts that gpufleet never deployed: their real memory, limits and processes, and a simulated driver."""

import pytest

from tests.lab.gpus import EIGHT_A100S, simulate
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import eventually, run

pytestmark = pytest.mark.lab


@pytest.fixture
def site(tmp_path, pair):
    operator = Operator(tmp_path)
    operator.hosts = {name: host.ssh_data() | {"managed": False} for name, host in zip("ab", pair, strict=True)}
    operator.workspace.write(operator.hosts)
    for host in pair:
        simulate(host, EIGHT_A100S)
    return operator


def test_healthy_hosts_pass_strictly(site):
    assert "OK: " in site.invoke("validate", "--strict").stdout


def test_a_small_dev_shm(site, pair):
    pair[1].sh("mount -t tmpfs -o size=64m shm /dev/shm")
    try:
        assert "67 MB free of 67 MB" in site.the_failure("b", "host.shm")["message"]
    finally:
        pair[1].sh("umount /dev/shm")


def test_memory_against_the_inventorys_threshold(site):
    site.workspace.write(site.hosts | {"a": site.hosts["a"] | {"thresholds": {"memory_fail_gb": 10**6}}})
    site.the_failure("a", "host.memory")


def test_a_services_real_limits(site, pair):
    pair[0].sh("systemd-run --quiet --unit narrow -p LimitNOFILE=256 python3 -m http.server -b 127.0.0.1 -d /srv 21001")
    site.workspace.write({"a": site.hosts["a"] | {"fastchat_controller": {}}})
    eventually(lambda: pair[0].sh("ss -Hltn sport 21001"))
    assert "may open only 256 files" in site.the_failure("a", "host.limits", "--only", "host.limits")["message"]
    pair[0].sh("systemctl stop narrow")


def test_fabric_manager_on_a_host_with_nvswitch(site, pair):
    def install(version):
        pair[0].write(
            "/usr/local/bin/nv-fabricmanager",
            f'#!/bin/sh\n[ "$1" ] && echo "Fabric Manager version is : {version}" || sleep 99\n',
        )
        pair[0].sh("chmod +x /usr/local/bin/nv-fabricmanager")

    pair[0].sh("touch /dev/nvidia-nvswitch0")
    try:
        install("515.65.01")
        assert "is 515.65.01, but the driver is 515.105.01" in site.the_failure("a", "driver.fabric-manager")["message"]
        install("515.105.01")
        assert "not running" in site.the_failure("a", "driver.fabric-manager")["message"]
        pair[0].sh("systemd-run --quiet --unit fabric nv-fabricmanager")
        assert site.outcomes()["a", "driver.fabric-manager"] == "pass: Fabric Manager 515.105.01 runs\n"
    finally:
        pair[0].sh("rm /dev/nvidia-nvswitch0")


def test_hosts_with_different_drivers_are_named(site, pair):
    simulate(pair[1], EIGHT_A100S.replace("515.105.01", "535.54.03"))
    assert (
        site.outcomes()["b", "group.uniform"]
        == "warn: the hosts of the group nodes differ in their driver: 515.105.01, 535.54.03\n"
    )


def test_diagnose_reads_the_kernel_log(site, pair):
    simulate(pair[1], EIGHT_A100S, "[  9.1] NVRM: Xid (PCI:0000:07:00): 79, pid=0, GPU has fallen off the bus.\n")
    assert "the kernel on b, line 1: gpu.health" in site.invoke("diagnose", "--host", "nodes", status=1).stdout


def test_a_validation_is_one_command_a_host_and_starts_no_torch(tmp_path):
    with lab(1, "sshd") as (host,):
        simulate(host, EIGHT_A100S)
        host.sh("python3 -m venv --without-pip /opt/env")
        torch = host.sh("echo /opt/env/lib/*/site-packages") + "/torch"
        host.write(f"{torch}/__init__.py", "open('/opt/started', 'w')")
        host.write(f"{torch}/version.py", "__version__ = '2.0.1'\ncuda = '11.7'")
        operator = Operator(tmp_path)
        operator.workspace.write({"a": host.ssh_data() | {"managed": False, "python": "/opt/env/bin/python"}})
        before = host.commands_received()
        assert "CUDA 11.7" in operator.outcomes()["a", "driver.version"]
        assert host.commands_received() - before == 1
        assert not (host.opt / "started").exists()


# It listens when started as TorchServe's JVM is, and otherwise notes who runs it.
SQUATTER = """\
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int main(int count, char **words) {
    if (strcmp(words[1], "ModelServer")) return fprintf(fopen("/tmp/ran-as", "a"), "%d\\n", getuid()) < 0;
    struct sockaddr_in address = {AF_INET, htons(8080), {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 9)) return 1;
    for (;;) close(accept(server, 0, 0));
}
"""


def test_whoever_holds_torchserves_port_is_not_run_as_root(site, pair):
    host = pair[0]
    run("cc", "-x", "c", "-", "-o", host.opt / "squatter", input=SQUATTER)
    site.workspace.write({"a": site.hosts["a"] | {"torchserve": [{"name": "ts", "models": {"m": {}}}]}})
    with host.running("/opt/squatter ModelServer", user="ops"):
        eventually(lambda: host.sh("ss -Hltn sport 8080"))
        site.validate()
    assert host.sh("cat /tmp/ran-as") == host.sh("id -u ops")
