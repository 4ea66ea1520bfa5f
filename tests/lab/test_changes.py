"""Changing a fleet that serves."""

import re
import shutil

import pytest

from tests.lab.fleet import SMOLLM
from tests.support import eventually, having, run, turn

pytestmark = [pytest.mark.lab, pytest.mark.stack]

AWKWARD = "a b \"c\" 'd' $HOME ${X} %n %(here)s \\ ; # é\nnext=line"
STAMPS = "find /opt/gpufleet /etc/systemd/system -maxdepth 4 -name var -prune -o -printf '%p %T@\\n' | sort | md5sum"


def test_a_second_deploy_changes_and_restarts_nothing(fleet):
    pids, stamps = fleet.pids(), [host.sh(STAMPS) for host in fleet.hosts.values()]
    assert fleet.invoke("plan").stdout.count("no changes") == 3
    output = fleet.pyinfra("serve", "--debug").text
    assert re.search(r"Grand total +15 +- +- +15", output), output
    assert [output.count(f"Running command on {name}:") for name in fleet.hosts] == [2, 2, 2]
    assert (fleet.pids(), [host.sh(STAMPS) for host in fleet.hosts.values()]) == (pids, stamps)


def test_a_changed_setting_restarts_only_its_own_service_and_text_stays_text(fleet):
    before = fleet.pids()
    with fleet.edited() as inventory:
        inventory["ctl"]["fastchat_api"] |= {
            "env": {"NOTE": AWKWARD},
            "args": ["--allowed-origins", '["$X %n ; \\\\"]'],
        }
        fleet.workspace.write(inventory)
        fleet.the_failure("ctl", "service.config")
        fleet.invoke("deploy", "--dry")
        fleet.pyinfra("serve", "--dry")
        assert fleet.restarted_since(before) == set()

        fleet.invoke("deploy")
        assert fleet.restarted_since(before) == {"fastchat-api"}
        process = f"/proc/{fleet.pids()['fastchat-api']}"
        assert f"NOTE={AWKWARD}" in fleet.ctl.sh(f"cat {process}/environ").split("\0")
        assert '["$X %n ; \\\\"]' in fleet.ctl.sh(f"cat {process}/cmdline").split("\0")


def test_a_new_api_key_restarts_only_the_api(fleet):
    before = fleet.pids()
    with fleet.edited():
        fleet.pyinfra("serve", "-y", env={"LAB_API_KEY": "another-key"})
        assert fleet.restarted_since(before) == {"fastchat-api"}
        assert list(fleet.chat(key="another-key", max_tokens=2))


def test_services_taken_out_are_stopped_and_the_rest_stay_as_they_are(fleet):
    before = fleet.pids()
    with fleet.edited() as inventory:
        del inventory["two"]["fastchat_workers"], inventory["two"]["torchserve"][0]
        fleet.workspace.write(inventory)
        fleet.invoke("deploy")
        assert fleet.pids() == {name: pid for name, pid in before.items() if name not in ("w2", "classify")}
        assert fleet.two.sh("ls /etc/systemd/system | grep gpufleet") == "gpufleet-echo.service"
        assert fleet.two.sh("ls /opt/gpufleet/var").split() == ["classify", "echo", "w2"]
        assert fleet.two.sh("ss -Hltn sport 21002 or sport 8080") == ""


def test_a_service_that_cannot_start_fails_the_deploy_with_its_log(fleet):
    with fleet.edited() as inventory:
        inventory["ctl"]["fastchat_api"]["args"] = ["--no-such-flag"]
        inventory["two"]["torchserve"][1] |= {"start_timeout": 20, "env": {"NOTE": "new"}}
        fleet.workspace.write(inventory)
        fleet.two.sh("touch /run/hang-echo")
        try:
            output = fleet.invoke("deploy", "--limit", "ctl", status=1).text
            with fleet.running("invoke", "deploy", "--limit", "two", until="rolling back") as deploy:
                fleet.two.sh("rm /run/hang-echo")
                output += deploy.seen + deploy.communicate(timeout=300)[0]
        finally:
            fleet.two.sh("rm -f /run/hang-echo")
        assert "fastchat-api keeps exiting" in output
        assert "unrecognized arguments: --no-such-flag" in output
        assert "echo does not answer after 20 s" in output
        assert "hangs on purpose" in output
        assert ("ctl", "service.config") in having("fail", fleet.validate())
        assert list(fleet.chat(max_tokens=2))
    fleet.settle()
    fleet.assert_healthy()


def test_an_unknown_template_is_found_before_the_worker_is_stopped(fleet):
    before = fleet.pids()
    with fleet.edited(deploy_afterwards=False) as inventory:
        inventory["one"]["fastchat_workers"][0]["conv_template"] = "orca2"
        fleet.workspace.write(inventory)
        assert "Did you mean 'orca-2'?" in fleet.invoke("deploy", status=1).text
    assert fleet.restarted_since(before) == set()


def test_a_taken_port_stops_the_deploy_before_any_change(fleet):
    before = fleet.pids()
    with fleet.one.running("python3 -m http.server 21050"), fleet.edited(deploy_afterwards=False) as inventory:
        inventory["one"]["fastchat_workers"][0]["port"] = 21050
        fleet.workspace.write(inventory)
        eventually(lambda: fleet.one.sh("ss -Hltn sport 21050"))
        assert re.search(r"w1 needs port 21050, which \S*python3", fleet.pyinfra("serve", "-y", status=1).text)
        assert "running with earlier settings" in fleet.invoke("status", status=1).stdout
        assert ("one", "host.ports") in having("fail", fleet.validate())
    assert fleet.restarted_since(before) == set()


def test_a_damaged_bundle_is_refused_and_bundle_fixes_it(fleet, bundle, tmp_path):
    folder = f"/opt/gpufleet/models/{SMOLLM['model'].replace('/', '--')}"
    checksum = fleet.one.sh(f"sha256sum {folder}/*/*/config.json").split()[0]
    fleet.one.sh(f"rm {folder}/*/*/config.json")
    own = tmp_path / "bundle"  # other tests use the shared one meanwhile
    with turn("bundle"):
        run("cp", "-al" if tmp_path.stat().st_dev == bundle.stat().st_dev else "-a", bundle, own, timeout=600)
    blob = own / "files" / checksum / "blob"
    spoilt = blob.read_bytes().replace(b"llama", b"alpac")
    blob.unlink()
    blob.write_bytes(spoilt)
    with fleet.edited() as inventory:
        fleet.workspace.write(inventory | {"one": inventory["one"] | {"bundle": str(own)}})
        assert "wrong checksum, so not installed: config.json" in fleet.invoke("deploy", status=1).text
        fleet.invoke("bundle", "--limit", "one")
        fleet.invoke("deploy")
    shutil.rmtree(own)


@pytest.mark.slow
def test_a_serial_deploy_may_reach_a_worker_before_its_controller(fleet):
    for host in fleet.hosts.values():
        host.sh("systemctl stop gpufleet-fastchat-controller gpufleet-w1", status=None)
    fleet.pyinfra("serve", "-y", "--serial")
    fleet.assert_healthy()


def test_services_return_after_a_reboot(fleet):
    for host in (fleet.ctl, fleet.two):
        host.reboot()
    eventually(lambda: fleet.invoke("validate", "--strict", status=None).returncode == 0, seconds=240)
    assert any("Paris" in (chunk.choices[0].delta.content or "") for chunk in fleet.chat("w2"))
