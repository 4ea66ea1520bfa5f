"""What ends a burn-in whose control machine is cut off, and keeps a second one out."""

import os
from types import SimpleNamespace

import pytest

from gpufleet.agent.burn_in import monitor as load_monitor
from gpufleet.agent.core.common import HostError, run
from gpufleet.agent.probe.sensors import PLOTTED, _thinned


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(load_monitor, "ADDRESS", f"\0gpufleet-test-{os.urandom(8).hex()}")
    monkeypatch.setattr(load_monitor, "time", clock)
    return clock


def test_the_load_goes_on_only_while_its_progress_is_asked_for(clock):
    assert load_monitor.progress() is None
    monitor = load_monitor.Monitor(1, patience=120)
    monitor.begin("under load", "together", [], seconds=600)
    for clock.now in (100, 200, 300):
        monitor.go_on()
        told = load_monitor.progress()
    assert told == {"stage": "under load, 50% of 10 min", "celsius": None}
    clock.now += 121
    with pytest.raises(HostError, match="the control machine was lost"):
        run(["sleep", "600"], 600, watch=monitor.go_on)


def test_a_host_has_one_burn_in_at_a_time(clock):
    load_monitor.Monitor(1, 120)
    with pytest.raises(HostError, match="another burn-in runs"):
        load_monitor.Monitor(1, 120)


def test_a_long_burn_keeps_its_peak_and_its_slowdowns():
    samples = [{"seconds": n, "celsius": 60 + 30 * (n == 777), "slowdowns": 8 * (n == 5)} for n in range(5000)]
    kept = _thinned(samples)
    assert (len(kept) <= PLOTTED, max(one["celsius"] for one in kept), kept[0]["slowdowns"]) == (True, 90, 8)
