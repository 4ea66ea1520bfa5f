"""The switch and the way back, against a fake service manager."""

import os
from functools import partial

import pytest

from gpufleet.agent.actions import claim, release
from gpufleet.agent.core import lease
from gpufleet.agent.core.common import HostError
from gpufleet.agent.trials import readiness
from tests.agent.bench import fill


def test_only_what_differs_is_drained_stopped_and_started(host):
    first = host.switch(a="1", b="1", c="1")
    second = host.switch(a="1", b="2", d="1")
    events = host.manager.events
    assert (sorted(events[:2]), events[2:]) == (["drain b", "drain c"], ["stop c", "stop b", "start b", "start d"])
    assert (host.history()["good"], host.history()["previous"]) == (second, first)
    host.switch(a="1", b="2", d="1")
    assert events == []


def test_one_worker_of_a_pool_serves_until_the_others_are_back(host):
    host.switch(w1="1", w2="1")
    host.switch(w1="2", w2="2")
    assert host.manager.events == ["drain w2", "stop w2", "start w2", "drain w1", "stop w1", "start w1"]
    host.switch(w1="3", w2="3", covered=["w"])
    assert host.manager.events[2:] == ["stop w2", "stop w1", "start w1", "start w2"]


def test_a_restart_drains_keeps_one_of_a_pool_serving_and_touches_nothing_else(host):
    host.switch(w1="1", w2="1", other="1")
    edited = host.layout.service_files("other") / "conf"
    edited.write_text("edited")
    before, events = host.history(), host.manager.events
    events.clear()
    release.restart(host.layout, ["w1", "w2"], [])
    assert events == ["drain w2", "stop w2", "start w2", "drain w1", "stop w1", "start w1"]
    assert (edited.read_text(), host.history()) == ("edited", before)


def test_a_restart_that_does_not_come_up_fails_and_keeps_its_log(host):
    host.switch(a="1")
    host.manager.start = lambda service: None
    with pytest.raises(HostError, match="a does not answer"):
        release.restart(host.layout, ["a"], [])
    assert "the log of a" in release.failed_logs(host.layout)["a"]
    with pytest.raises(HostError, match="has no b"):
        release.restart(host.layout, ["b"], [])


def test_a_reloadable_file_changes_without_a_restart_also_on_the_way_back(host):
    host.switch(a="1", routes="one")
    assert host.reloaded() == []
    host.switch(a="1", routes="two")
    assert (host.manager.events, host.reloaded()) == ([], [f"two {os.getpid()}"])
    host.switch(a="1", routes="two")
    release.go_back(host.layout, [])
    assert (host.manager.events, host.reloaded()[1:]) == ([], [f"one {os.getpid()}"])


def test_an_edited_reloadable_file_is_restored_and_a_restart_needs_no_reload(host):
    host.switch(a="1", routes="one")
    (host.layout.service_files("a") / "routes").write_text("edited")
    host.switch(a="1", routes="one")
    assert (host.manager.events, host.reloaded()) == ([], [f"one {os.getpid()}"])
    host.switch(a="2", routes="two")
    host.switch(a="2", routes="two")
    assert len(host.reloaded()) == 1


def test_a_reload_that_fails_rolls_back(host):
    good = host.switch(a="1", routes="one")
    with pytest.raises(HostError, match=f"It is rolled back, and {good} answers again"):
        host.switch(a="1", routes="bad")
    assert (host.manager.events, [line.split()[0] for line in host.reloaded()]) == ([], ["bad", "one"])


def test_a_service_that_no_longer_reloads_is_restarted_on_the_way_back(host):
    good = host.switch(a="1", routes="bad, but a start reads it")
    with pytest.raises(HostError, match=f"It is rolled back, and {good} answers again"):
        host.switch(a="1", routes="bad")
    assert host.manager.events == ["drain a", "stop a", "start a"]


def test_a_release_that_does_not_come_up_is_rolled_back_with_the_old_secret(host, capsys):
    good = host.switch(a="1", b="1", secrets={"a": {"api_key": "old"}})
    with pytest.raises(HostError, match=f"It is rolled back, and {good} answers again"):
        host.switch(a="broken", secrets={"a": {"api_key": "new"}})
    assert (host.manager.running, host.history()["good"]) == ({"a": "1", "b": "1"}, good)
    assert host.layout.secret("a", "api_key").read_text() == "old"
    output = capsys.readouterr().out
    assert ("the log of a" in output, "chat/completions" in output) == (True, False)


def test_an_error_of_any_kind_rolls_back(host):
    host.switch(a="1")

    def fail_once():
        host.manager.on_stop = None
        raise KeyError("surprise")

    host.manager.on_stop = fail_once
    with pytest.raises(HostError, match="It is rolled back"):
        host.switch(a="2")
    assert host.manager.running == {"a": "1"}


def test_a_host_that_stays_down_says_so(host):
    host.switch(a="1")
    host.manager.start = lambda service: None
    with pytest.raises(HostError, match="does not come back either, and a is down"):
        host.switch(a="2")


def test_all_is_synced_before_the_first_stop(host, monkeypatch):
    host.switch(a="1", secrets={"a": {"api_key": "old"}})
    synced, sync, at_stop = set(), os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), sync(file)))
    host.manager.on_stop = lambda: at_stop.append(set(synced))
    host.switch(a="2", secrets={"a": {"api_key": "new"}})
    files = [path for path in host.layout.current.resolve().rglob("*") if path.is_file()]
    files += [host.manager.definition("a"), host.layout.secret("a", "api_key")]
    assert len(files) == 6
    assert {path.stat().st_ino for path in files} <= at_stop[0]


@pytest.mark.parametrize("free", range(0, 44, 4))
def test_on_a_nearly_full_disk_a_switch_succeeds_or_touches_nothing(small_disk_host, free):
    host, disk = small_disk_host, small_disk_host.layout.prefix.parent
    host.switch(a="1", b="1")
    host.switch(a="2", b="1")
    (disk / "room").write_bytes(bytes(free << 10))
    fill(disk)
    (disk / "room").unlink()
    before = host.files()
    try:
        host.switch(a="3", b="3")
    except HostError as failure:
        assert ("No service was touched" in failure.message, host.manager.events, host.files()) == (True, [], before)
        assert free < 40
    else:
        assert (host.manager.running, host.faults()) == ({"a": "3", "b": "3"}, [])


def test_going_back_needs_no_free_disk_though_something_keeps_filling_it(small_disk_host, monkeypatch):
    host, disk = small_disk_host, small_disk_host.layout.prefix.parent
    good = host.switch(a="1", b="1", secrets={"a": {"api_key": "old"}})
    replace = os.replace
    host.manager.on_stop = lambda: monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), fill(disk)))
    with pytest.raises(HostError, match="It is rolled back"):
        host.switch(a="broken", c="1", secrets={"a": {"api_key": "new"}})
    assert (host.manager.running, host.history()["good"], host.faults()) == ({"a": "1", "b": "1"}, good, [])
    assert host.layout.secret("a", "api_key").read_text() == "old"
    assert host.layout.secret("a", "api_key").stat().st_mode & 0o777 == 0o400


def test_rollback_restart_and_removal_work_on_a_full_disk(small_disk_host, monkeypatch):
    host, disk = small_disk_host, small_disk_host.layout.prefix.parent
    monkeypatch.setattr(lease, "caller", {"token": "t", "who": "ada"})
    first = host.switch(a="1", b="1")
    host.switch(a="2")
    for step in (release.go_back, *[partial(release.restart, names=["a"])] * 40):
        fill(disk)
        claim.reserve(host.layout)
        step(host.layout, covered=[])
        assert (host.manager.running, host.history()["good"]) == ({"a": "1", "b": "1"}, first)
    fill(disk)
    release.remove(host.layout)
    assert (host.manager.running, host.files()) == ({}, {})


def test_a_lease_of_a_newer_format_keeps_us_out(host):
    host.switch(a="1")
    host.layout.lease.write_text('{"format": 2}')
    with pytest.raises(HostError, match="newer gpufleet"):
        release.restart(host.layout, ["a"], [])


def test_a_rollback_can_be_undone_and_then_made_again(host):
    first, second = host.switch(a="1"), host.switch(a="2")
    before = host.history()
    assert release.files_on_the_way_back(host.layout, "conf").keys() == {"a"}
    release.go_back(host.layout, [])
    release.go_forward(host.layout, before, [])
    assert (host.layout.current.resolve().name, host.history()) == (second, before)
    release.go_back(host.layout, [])
    assert host.layout.current.resolve().name == first


@pytest.mark.parametrize(("uptime", "verdict"), [(0.5, None), (60, "keeps losing its workers: no")])
def test_the_retries_of_its_last_run_are_not_held_against_a_service(host, uptime, verdict):
    host.manager.log = lambda name, lines: "gpufleet: starting\n" + "Retry worker\n" * 3
    health, seen = {"start_timeout": 600, "retry_line": "Retry worker"}, {"state": "running", "manager": "fake"}
    assert readiness._verdict(host.layout, "a", health, seen | {"uptime": uptime}, {"error": "no"}, 0, 1) == verdict
