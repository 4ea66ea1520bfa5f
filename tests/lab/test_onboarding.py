"""onboard, with a small stack. test_live.py onboards a worker with the real one."""

import ast
import json

import pytest

from tests.lab.gpus import machine, on_gpu, simulate, unplug
from tests.lab.small import SmallFleet, write_small_stack
from tests.support import having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

SITE_CHECK = """
from gpufleet.validation import check, fail

@check("site.burn-in", command="echo >>/srv/burn-ins; test ! -e /srv/faulty", deep=True)
def burn_in(host, ran):
    if ran.status:
        yield fail("the burn-in failed", fix="Call the vendor.")
"""
H100S = machine("580.95.05", "H100", "H100")


@pytest.fixture(scope="module")
def small(tmp_path_factory, pair, bundle):
    small = SmallFleet(pair, tmp_path_factory.mktemp("onboarding"), bundle)
    (small.workspace.path / "checks/site.py").write_text(SITE_CHECK)
    small.want("v1")
    small.gather()
    return small


def report(small):
    return json.loads((small.workspace.path / "acceptance/a.json").read_text())


def test_a_host_that_is_not_in_the_inventory_gets_its_entry(small, pair):
    simulate(pair[1], H100S)
    small.workspace.write({"ctl": small.entries("v1")["ctl"] | {"ssh_openssh_options": ["SetEnv=TOKEN=hush"]}})
    printed = small.invoke("onboard", f"ops@{pair[1].address}", status=1).stdout
    assert "hush" not in printed and "# SetEnv may hold a password" in printed
    assert "# 2 x NVIDIA H100 (81559 MiB), driver 580.95.05" in printed
    ((name, data),) = ast.literal_eval(f"[{printed}]")
    assert (name, data["stack"], data["address"], data["ssh_user"]) == (pair[1].address, "cu130", name, "ops")
    assert pair[1].sh("ls /opt /home/ops") == "/home/ops:\n\n/opt:"
    small.workspace.write({name: data})
    assert "stack cu130 on cuda" in small.invoke("plan").stdout


@pytest.mark.parametrize(
    ("fault", "status"),
    [("ecc_uncorrected 2", "fail"), ("deny EccErrors", "unknown")],
)
def test_a_bad_gpu_keeps_it_out_before_any_install_and_deploys_honour_that(small, pair, fault, status):
    simulate(pair[1], on_gpu(H100S, 1, fault))
    small.want("v1", device="auto")
    assert "a is refused" in small.invoke("onboard", "a", status=1).stdout
    assert (report(small)["accepted"], having(status, report(small)["reasons"])) == (False, {("a", "gpu.health")})
    unplug(pair[1])
    assert "onboarding refused it for gpu.health" in small.deploy("--limit", "a", status=1)
    assert pair[1].sh("ls /opt/gpufleet").split() == ["gpufleet.json", "state"]


def test_a_deep_check_keeps_its_services_from_starting(small, pair):
    small.workspace.write({"ctl": small.entries("v1", peer_firewall=True)["ctl"]})
    small.invoke("onboard", "ctl")
    small.want("v1", peer_firewall=True)
    pair[1].sh("touch /srv/faulty")
    assert "the burn-in failed" in small.invoke("onboard", "a", status=1).stdout
    small.deploy(status=1)
    assert small.serving() == {"ctl": "v1", "a": None}
    assert pair[1].address not in pair[0].sh("nft list ruleset")


def test_services_that_do_not_come_up_are_taken_out_again(small, pair):
    pair[1].sh("rm /srv/faulty")
    small.want("v1", broken=["a"], peer_firewall=True)
    small.invoke("onboard", "a", status=1)
    assert having("fail", report(small)["reasons"]) == {("a", "service.running")}
    assert pair[1].sh("systemctl is-active gpufleet-fastchat-api", status=None) != "active"
    assert "not passed its onboarding" in small.invoke("restart", "--limit", "a", status=1).stderr


def test_it_goes_on_after_a_kill_without_repeating_the_deep_checks(small, pair):
    write_small_stack(small.workspace.path, "other")
    small.want("v1", peer_firewall=True, stack="other")
    pair[1].sh("rm /srv/burn-ins")
    for step in ("installing its stack", "starting its services"):
        with small.running("gpufleet", "onboard", "a", until=step):
            pass
    assert "onboarding refused it for service.running" in small.deploy("--limit", "a", status=1)
    output = small.invoke("onboard", "a").stdout
    assert "passed the deep checks already" in output
    assert pair[1].sh("wc -l </srv/burn-ins") == "1"
    assert small.serving() == {"ctl": "v1", "a": "v1"}
    assert report(small)["accepted"]
    assert {("a", "site.burn-in"), ("a", "fastchat.controller")} <= having("pass", report(small)["findings"])
    assert "burn-in" in (small.workspace.path / "acceptance/a.html").read_text()


def test_an_ignored_check_does_not_keep_it_out(small, pair):
    pair[1].sh("touch /srv/faulty")
    assert "Its services still run" in small.invoke("onboard", "a", status=1).stdout
    assert small.serving()["a"] == "v1"
    small.want("v1", peer_firewall=True, ignore_checks=["site.burn-in"])
    assert "a is accepted with waivers." in small.invoke("onboard", "a", "--minutes", "0").stdout
    assert report(small)["ignored"] == ["site.burn-in"]
    assert [one["subject"] for one in report(small)["waivers"]] == ["burn-in", "site.burn-in"]
    kept = [json.loads(path.read_text()) for path in sorted(small.workspace.path.glob("acceptance/earlier/a-*.json"))]
    assert [one["verdict"] for one in kept[-2:]] == ["ACCEPTED", "REFUSED"]
    small.deploy()
