"""Withdrawals and the record of changes, against a fake service manager."""

import pytest

from gpufleet.agent.actions import release
from gpufleet.agent.core import audit, lease, withdrawals
from gpufleet.agent.core.common import HostError
from tests.agent.bench import fill


@pytest.fixture
def sick(host):
    """w1 was taken off its GPU. A definition that ends in ! is on another."""
    host.further_keys = lambda name, text: {"gpus": [f"GPU-{name}{'!' * text.endswith('!')}"]}
    host.switch(w1="1", w2="1")
    host.manager.events.clear()
    release.withdraw_replica(host.layout, "w1", "ECC", [])
    assert host.manager.events == ["drain w1", "stop w1"]
    return host


def test_no_deploy_rollback_or_restart_starts_a_withdrawn_service(sick):
    sick.switch(w1="2", w2="2")
    assert (sick.manager.running, sick.manager.definition("w1").read_text()) == ({"w2": "2"}, "2")
    release.go_back(sick.layout, [])
    release.restart(sick.layout, ["w1", "w2"], [])
    with pytest.raises(HostError, match="rolled back"):
        sick.switch(w1="3", w2="broken")
    assert sick.manager.running == {"w2": "1"}
    release.restart(sick.layout, ["w1"], [], lifted=["w1"])
    assert (sick.manager.running.keys(), withdrawals.read(sick.layout)) == ({"w1", "w2"}, {})


def test_on_another_gpu_it_starts_and_no_rollback_moves_it_to_a_faulty_one(sick):
    sick.switch(w1="2!", w2="1")
    assert (sick.manager.running["w1"], withdrawals.read(sick.layout)) == ("2!", {})
    with pytest.raises(HostError, match="w1 would return to the faulty GPU-w1"):
        release.go_back(sick.layout, [], faulty=["GPU-w1"])
    release.go_back(sick.layout, [], faulty=["GPU-w2"])
    assert sick.manager.running == {"w1": "1", "w2": "1"}


def test_one_that_does_not_come_up_stays_withdrawn(sick):
    sick.switch(w1="broken", w2="1")
    with pytest.raises(HostError, match="w1 does not answer"):
        release.restart(sick.layout, ["w1"], [], lifted=["w1"])
    assert (sick.manager.events[-1], list(withdrawals.read(sick.layout))) == ("stop w1", ["w1"])


def test_a_damaged_record_of_it_is_a_fault(sick):
    sick.layout.withdrawals.write_text("{")
    assert sick.faults() == ["withdrawals"]


def test_each_change_is_recorded_with_who_and_the_result(host, monkeypatch):
    monkeypatch.setattr(lease, "caller", {"user": "ada@ctl", "command": "deploy"})
    first, second = host.switch(a="1", b="1"), host.switch(a="2")
    with pytest.raises(HostError):
        host.switch(a="broken")
    lease.caller.update(user="bob@ctl", command="rollback")
    release.go_back(host.layout, [])
    changes = audit.read(host.layout, 3)
    assert [(one["who"], one["command"], one["result"]) for one in changes] == [
        ("ada@ctl", "deploy", "ok"),
        ("ada@ctl", "deploy", "failed"),
        ("bob@ctl", "rollback", "ok"),
    ]
    assert changes[0]["details"] == ["remove b", "restart a: its settings have changed"]
    assert f"It is rolled back, and {second} answers again" in changes[1]["error"]
    assert changes[2]["what"] == f"roll back from release {second} to {first}"


def test_a_killed_change_shows_and_a_cut_line_costs_only_itself(host):
    host.switch(a="1")
    with pytest.raises(KeyboardInterrupt), audit.recorded(host.layout, "be killed"):
        raise KeyboardInterrupt
    with open(host.layout.changes, "ab") as file:
        file.write(b'\n[]\n{"id": "x"}\n{"id": "cut\xff')
    host.switch(a="2")
    assert [one["result"] for one in audit.read(host.layout, 9)] == ["ok", "unfinished", "ok"]


def test_the_record_is_bounded(host, monkeypatch):
    monkeypatch.setattr(audit, "LIMIT", 5000)
    host.switch(a="1")
    for number in range(100):
        audit.note(host.layout, f"change {number}")
    assert host.layout.changes.stat().st_size < 5500
    assert [one["what"] for one in audit.read(host.layout, 2)] == ["change 98", "change 99"]


def test_a_full_disk_keeps_no_replica_in_traffic(small_disk_host):
    host = small_disk_host
    host.further_keys = lambda name, text: {"gpus": ["GPU-0"]}
    host.switch(w1="1")
    fill(host.layout.prefix.parent)
    release.withdraw_replica(host.layout, "w1", "ECC", [])
    assert (host.manager.running, list(withdrawals.read(host.layout))) == ({}, ["w1"])
