"""The drain of an engine, against a server on loopback that plays back its metrics."""

import itertools
import time

import pytest

from gpufleet.agent.actions import drain_engine
from gpufleet.agent.core.common import HostError
from tests.support import free_ports, http_server

SILENT = None


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    for name, seconds in {"POLL": 0.01, "QUIET": 0.05, "CALL": 0.3, "LEAST_STALL": 0}.items():
        monkeypatch.setattr(drain_engine, f"{name}_SECONDS", seconds)


def metrics(running, waiting=0, tokens=0):
    return (
        f'# TYPE e:running gauge\ne:running{{engine="0",model="a}} 7"}} 0.0\ne:running{{engine="1"}} {running}\n'
        f"e:waiting {waiting}\ne:waiting_by_reason 9\ne:tokens_total {tokens:e}\nprocess_cpu {time.monotonic()}\n"
    )


class Engine:
    def __init__(self, readings, page=401):
        self.readings, self.page, self.given, self.keys = iter(readings), page, [], set()

    def __call__(self, request):
        self.keys.add(request.headers["Authorization"])
        if request.path == "/page":
            return (self.page, {}) if self.page else time.sleep(0.5)
        self.given.append(reading := next(self.readings, (0,)))
        return time.sleep(0.5) if reading is SILENT else (200, metrics(*reading).encode())


def drain(url, timeout=20, gauges=("e:running", "e:waiting")):
    return drain_engine.drain(url, "/page", [401], list(gauges), {"value": "k"}, timeout)


def test_it_waits_for_running_and_waiting_requests_through_a_long_step_and_a_short_lull():
    readings = [(2, 1), *[SILENT] * 4, (1,), (0,), (0, 1), (1,)]
    with http_server(engine := Engine(readings)) as url:
        assert drain(url) == {}
    assert engine.given[: len(readings) + 2] == [*readings, (0,), (0,)]
    assert engine.keys == {None, "Bearer k"}


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (Engine((1, 0, tokens) for tokens in itertools.count()), "still has requests after 1 s"),
        (Engine(itertools.repeat((1,))), "no progress"),
        (Engine(itertools.repeat(SILENT)), "no progress"),
        (Engine([], page=SILENT), "was silent"),
    ],
)
def test_a_busy_engine_gets_the_timeout_and_a_frozen_one_less(engine, words):
    with http_server(engine) as url, pytest.raises(HostError, match=words):
        drain(url, timeout=1.4)


def test_another_program_gets_no_key_and_a_missing_gauge_is_not_taken_for_zero():
    with http_server(other := Engine([], page=200)) as url, pytest.raises(HostError, match="HTTP 200"):
        drain(url)
    assert other.keys == {None}
    with http_server(Engine([])) as url, pytest.raises(HostError, match="lacks e:queued"):
        drain(url, gauges=["e:running", "e:queued"])


def test_an_engine_that_has_exited_is_drained():
    assert drain(f"http://127.0.0.1:{free_ports(1)[0]}") == {}
