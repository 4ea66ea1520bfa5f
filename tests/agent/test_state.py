"""Damaged records: each is named, none stops the agent, and what can be worked out is fixed."""

import os

import pytest

from gpufleet.agent.actions import release, repair
from gpufleet.agent.probe import services, state

DAMAGE = {
    "emptied": lambda path: path.write_text(""),
    "cut": lambda path: path.write_text('{"format": 1, "good": "ab'),
    "bare": lambda path: path.write_text('{"format": 1}'),
    "zeros": lambda path: path.write_bytes(bytes(4096)),
    "fifo": lambda path: (path.unlink(missing_ok=True), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("name", "part"), [("gpufleet.json", "marker"), ("state/host/history.json", "history"), ("state/a.json", "start")]
)
def test_what_the_host_fixes_by_itself(host, name, part, damage):
    good = host.switch(a="1")
    DAMAGE[damage](host.layout.prefix / name)
    assert (host.faults(), services.observe(host.layout)["a"]["state"]) == ([part], "running")
    repair.fix_records(host.layout)
    assert (host.faults(), host.history()["good"]) == ([], good)
    host.switch(a="1")
    assert host.manager.events == []


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["release.json", "health.json"])
def test_a_switch_writes_a_damaged_release_anew_and_restarts_nothing(host, name, damage):
    host.switch(a="1")
    DAMAGE[damage](host.layout.current / name)
    assert host.faults() == ["release"]
    host.switch(a="1")
    assert (host.faults(), host.manager.events) == ([], [])


def test_a_previous_release_that_is_lost_is_given_up(host):
    first = host.switch(a="1")
    host.switch(a="2")
    (host.layout.releases / first / "release.json").unlink()
    assert host.faults() == ["previous release"]
    repair.fix_records(host.layout)
    assert (host.faults(), host.history()["previous"]) == ([], None)


@pytest.mark.parametrize("name", ["gpufleet.json", "state/host/history.json", "state/a.json", "current/release.json"])
@pytest.mark.parametrize("damage", [DAMAGE["emptied"], os.unlink])
def test_removal_is_not_held_up(host, name, damage):
    host.switch(a="1")
    damage(host.layout.prefix / name)
    release.remove(host.layout)
    assert (host.manager.running, host.files()) == ({}, {})


def test_a_record_of_a_newer_gpufleet_is_no_damage(host):
    host.switch(a="1")
    host.layout.history.write_text('{"format": 2}')
    assert state.examine(host.layout)["refusal"][1] == "Upgrade gpufleet."
