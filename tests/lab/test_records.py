"""A host's records: damaged ones, and those that say whose it is."""

import shutil

import pytest

from tests.lab.small import SmallFleet
from tests.support import having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

PIDS = "pgrep -u gpufleet python"
V1 = {"ctl": "v1", "a": "v1"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory, pair, bundle):
    small = SmallFleet(pair, tmp_path_factory.mktemp("records"), bundle)
    small.want("v1", peer_firewall=True)
    small.gather()
    small.deploy()
    return small


@pytest.fixture
def small(installed):
    installed.want("v1", peer_firewall=True)
    if installed.serving() != V1:
        installed.deploy()
    return installed


@pytest.mark.parametrize(
    ("names", "restarts"),
    [
        ("gpufleet.json state/host/history.json state/fastchat-api.json state/host/owner.json", False),
        ("current/release.json current/health.json state/host/firewall.json state/host/lock.json", False),
        pytest.param("current/stack/stack.json", True, marks=pytest.mark.slow),
    ],
)
def test_damaged_records_fail_host_state_and_repair_fixes_them(small, names, restarts):
    host, before = small.hosts["ctl"], small.hosts["ctl"].sh(PIDS)
    host.sh(f"cd /opt/gpufleet && truncate -s 0 {names}")
    findings = small.validate()
    assert (having("fail", findings), having("unknown", findings)) == ({("ctl", "host.state")}, set())
    assert len([one for one in findings if one["status"] == "fail"]) == len(names.split())
    assert small.invoke("status").stdout.count("running") == 3
    small.invoke("repair", "--yes")
    assert (host.sh(PIDS) != before, small.invoke("plan").stdout.count("no changes")) == (restarts, 2)
    assert '"gpufleet"' in host.sh("cat /opt/gpufleet/gpufleet.json")


def test_rollback_passes_over_no_host_in_silence(small):
    small.want("v2", peer_firewall=True)
    small.deploy()
    small.hosts["a"].sh(": >/opt/gpufleet/state/host/history.json")
    refusal = small.invoke("rollback", status=1).stderr
    assert ("a: its releases are unknown" in refusal, "invoke rollback --limit ctl" in refusal) == (True, True)
    assert small.serving() == {"ctl": "v2", "a": "v2"}
    small.invoke("repair", "--yes")
    assert "a: left alone, since it has no previous release" in small.invoke("rollback").stdout


@pytest.mark.parametrize("second", [{}, {"maintenance": True}])
def test_one_machine_under_two_entries_is_refused(small, second):
    entries, before = small.entries("v1", peer_firewall=True), small.hosts["a"].sh(PIDS)
    small.workspace.write(entries | {"a2": entries["a"] | {"fastchat_api": {"name": "other"}} | second})
    assert "are one machine" in small.deploy("--limit", "a2", status=1)
    if not second:
        assert having("fail", small.validate("--only", "host.state")) == {("a", "host.state"), ("a2", "host.state")}
    assert small.hosts["a"].sh(PIDS) == before


def test_a_clone_and_a_renamed_entry_go_on_and_a_stranger_must_take_over(small, pair, tmp_path):
    clone, stranger = (SmallFleet(pair, tmp_path / name, small.bundle) for name in ("clone", "stranger"))
    shutil.copytree(small.workspace.path, clone.workspace.path, dirs_exist_ok=True)
    entries = small.entries("v2", peer_firewall=True)
    clone.workspace.write({"ctl": entries["ctl"], "renamed": entries["a"]})
    clone.deploy()
    assert small.serving() == {"ctl": "v2", "a": "v2"}

    other = clone.workspace.path / "inventory/staging.py"
    shutil.copy(other.with_name("gpu.py"), other)
    assert "was deployed from inventory/gpu.py" in clone.invoke("deploy", "--inventory", other, status=1).text

    stranger.workspace.write({"mine": entries["ctl"] | {"fastchat_api": None}})
    for output in (
        stranger.deploy(status=1),
        stranger.pyinfra("remove", "-y", status=1).text,
        *(stranger.invoke(task, status=1).text for task in ("plan", "restart", "rollback")),
    ):
        assert "was deployed from another workspace, as ctl" in output
    stranger.the_failure("mine", "host.state")
    assert len(small.notes("ctl")) == 2
    stranger.deploy("--data", "take_over_prefix=true")
    assert len(small.notes("ctl")) == 1
    assert "as mine" in small.deploy("--limit", "ctl", status=1)
    small.deploy("--data", "take_over_prefix=true")
    assert small.serving() == V1


def test_a_deploy_stops_before_any_restart_while_the_controller_is_down(small):
    before = small.hosts["a"].sh(PIDS)
    entries = small.entries("v2", peer_firewall=True)
    small.hosts["ctl"].sh("systemctl stop gpufleet-fastchat-controller")
    small.workspace.write(entries | {"ctl": entries["ctl"] | {"ssh_port": 2222}})
    output = small.deploy(status=1)
    assert "fastchat-api needs fastchat-controller on ctl, which does not answer" in output
    assert small.hosts["a"].sh(PIDS) == before
