"""What is posted, and what is kept. Each round opens the database anew, as after a restart."""

import gc
import os
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from gpufleet.errors import UsageError
from gpufleet.snapshot.records import Lease
from tests.watch.fleets import Watched

ECC = "FAIL gpu.health on a"


def query(fleet, sql):
    with closing(sqlite3.connect(fleet.database)) as connection:
        return connection.execute(sql).fetchall()


def test_a_fault_is_told_once_when_it_appears_and_once_when_it_clears(fleet):
    fleet.spoil("a")
    (text,) = fleet.round()
    assert text.startswith(f"{ECC}\nGPU 0: 2 uncorrected ECC errors\nfix: Stop what runs there")
    fleet.spoil("a", errors=3)
    assert fleet.round() == []
    fleet.spoil("a", gpu=1)
    assert "GPU 1: 2 uncorrected" in fleet.round()[0]
    fleet.spoil("a", errors=0)
    assert fleet.round() == ["CLEARED gpu.health on a\nGPU 0: 2 uncorrected ECC errors"]
    assert fleet.round() == []
    spans = query(fleet, "SELECT gpus, until - since FROM results WHERE status = 'fail' ORDER BY since")
    assert spans == [("GPU 0", 180), ("GPU 1", None)]
    assert query(fleet, "SELECT count(*), max(value) FROM measurements WHERE host = 'a' AND name = 'gpus'") == [(6, 2)]


def test_many_hosts_with_one_fault_are_one_alert(tmp_path):
    fleet = Watched(tmp_path, "abcdefghijkl")
    fleet.spoil(*"abcdefghij")
    fleet.spoil("k", gpu=1)
    (text,) = fleet.round()
    assert (text.splitlines()[0], len(text.splitlines())) == ("FAIL gpu.health on 11 hosts", 5)
    assert fleet.alerts[0]["hosts"] == list("abcdefghijk")


def test_a_fault_that_cannot_be_looked_for_has_not_cleared(fleet):
    fleet.spoil("a")
    fleet.round()
    snapshot = fleet.snapshots.pop("a")
    assert fleet.heads() == ["FAIL host.reachable on a"]
    fleet.snapshots["a"] = snapshot
    assert fleet.heads() == ["CLEARED host.reachable on a"]
    fleet.spoil("a", errors=None)
    fleet.hosts["a"]["ignore_checks"] = ["gpu.uniform"]
    snapshot.driver.gpus[0].unread = {"ecc_errors": "Unknown Error"}
    assert fleet.round() == fleet.round(limit=["b"]) == []
    snapshot.driver.gpus[1].unread = snapshot.driver.gpus[0].unread
    assert fleet.heads() == ["UNKNOWN gpu.health on a"]
    del snapshot.driver.gpus[0]
    assert fleet.heads() == ["FAIL gpu.count on a", "UNKNOWN gpu.health on a"]


def test_an_unknown_that_was_always_there_hides_no_clearing(fleet):
    fleet.snapshots["a"].errors["xids"] = "not permitted"
    assert fleet.heads() == ["UNKNOWN gpu.health on a"]
    fleet.spoil("a")
    assert fleet.heads() == [ECC]
    fleet.spoil("a", errors=0)
    assert fleet.heads() == ["CLEARED gpu.health on a"]


def test_a_host_that_leaves_is_said_to_be_unchecked(fleet):
    fleet.spoil("a", "b")
    fleet.round()
    fleet.hosts["a"]["maintenance"] = True
    del fleet.hosts["b"], fleet.snapshots["b"]
    text = fleet.round()[-1]
    assert "no longer checked: the host is in maintenance" in text and "the host has left the inventory" in text


def test_a_warning_that_becomes_a_failure_is_told(fleet):
    fleet.snapshots["a"].disks[0].free = 3 * 10**9
    fleet.snapshots["a"].disks[1].free = 3 * 10**9
    assert fleet.heads() == ["WARN host.disk on a"]
    fleet.snapshots["a"].disks[0].free = 10
    assert fleet.heads() == ["NOW FAIL host.disk on a"]


def test_a_service_that_dies_and_returns_between_rounds_is_told_each_time(fleet):
    seen = fleet.snapshots["a"].services["chat"]
    seen.pid = 8  # longer ago than its manager tells
    assert fleet.round()[0].startswith("RESTARTED service.running on a\nchat ended and came back")
    seen.pid, seen.exits = 9, ["code=killed"]
    assert fleet.heads() == ["WARN service.running on a"]
    seen.pid, seen.exits = 10, ["code=killed"] * 2
    assert fleet.heads() == ["RESTARTED service.running on a"]
    seen.pid, seen.started = 11, fleet.now  # by gpufleet
    assert fleet.round() == []
    seen.pid, fleet.snapshots["a"].boot = 12, "another"
    assert "the host has rebooted" in fleet.round()[0]


def test_a_deploy_raises_no_alert_of_its_services_and_hides_no_gpu(fleet):
    fleet.snapshots["a"].lease = Lease(holder="ada@ctl", busy=True)
    fleet.stop("a", "chat")
    fleet.spoil("a", gpu=1)
    assert fleet.heads() == [ECC]
    fleet.snapshots["a"].lease = Lease()
    assert fleet.heads() == ["FAIL service.running on a"]


def test_a_first_webhook_gets_the_faults_that_only_a_terminal_has_seen(tmp_path):
    fleet = Watched(tmp_path)
    fleet.spoil("a")
    assert fleet.heads(has_webhook=False) == [ECC]
    assert query(fleet, "SELECT count(*) FROM alerts WHERE waiting") == [(0,)]
    assert (fleet.heads(), fleet.heads()) == ([ECC], [])
    fleet.spoil("a", errors=0)
    fleet.round(has_webhook=False)
    assert (fleet.round(), query(fleet, "SELECT count(*) FROM alerts WHERE waiting")) == ([], [(2,)])


def test_a_first_round_that_fails_is_posted_once(tmp_path):
    fleet = Watched(tmp_path, "a")
    for _ in range(2):
        with fleet.watcher() as watcher:
            watcher.take_failure("it hangs", "", fleet.now)
    assert query(fleet, "SELECT count(*) FROM alerts WHERE waiting") == [(1,)]


def test_a_hosts_text_calls_no_channel(fleet):
    fleet.snapshots["a"].driver.gpus[0].error = "<!channel> & <https://x|y>"
    fleet.round()
    assert "&lt;!channel&gt; &amp; " in "".join(one["text"] for one in fleet.alerts)
    assert not [one for one in fleet.alerts if "<" in one["text"]]


def test_a_thousand_rounds_grow_neither_the_file_nor_the_memory_nor_the_open_files(fleet):
    well = fleet.found(limit=["a"])
    fleet.spoil("a")
    sick, used = fleet.found(limit=["a"]), []
    with fleet.watcher(max_bytes=150_000) as watcher:
        watcher.store._sql.execute("PRAGMA synchronous = OFF")
        tracemalloc.start()
        for number in range(1000):
            watcher.take(sick if number % 10 == 0 else well, fleet.now + number)
            while number and (waiting := watcher.store.next_waiting(1)):  # all but the first are posted
                watcher.store.mark_sent(waiting[0])
            if number in (199, 999):
                gc.collect()
                used.append((tracemalloc.get_traced_memory()[0], len(os.listdir("/proc/self/fd"))))
        tracemalloc.stop()
    assert used[1][0] - used[0][0] < 50_000 and used[1][1] == used[0][1]
    assert fleet.database.stat().st_size <= 150_000
    ((rounds, last),) = query(fleet, "SELECT count(*), max(id) FROM rounds")
    assert (20 < rounds < 1000, last) == (True, 1001)
    assert query(fleet, "SELECT id FROM alerts WHERE waiting") == [(1,)]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda fleet: fleet.database.write_bytes(b"not a database" * 100), "is damaged"),
        (lambda fleet: query(fleet, "PRAGMA user_version = 2"), "from a newer gpufleet"),
        (lambda fleet: query(fleet, "PRAGMA user_version = 0"), "another program's"),
    ],
)
def test_a_database_that_is_not_usable_is_refused_and_left_alone(fleet, spoil, expected):
    spoil(fleet)
    before = fleet.database.read_bytes()
    with pytest.raises(UsageError, match=expected):
        fleet.round()
    assert fleet.database.read_bytes() == before


def test_a_second_watch_is_refused(fleet):
    with fleet.watcher(), pytest.raises(UsageError, match="another watch"):
        fleet.round()
