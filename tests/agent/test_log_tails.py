"""Following a log under supervisord, and what counts as a heartbeat."""

import pytest

from gpufleet.agent.core.layout import Layout
from gpufleet.agent.core.supervisor import Supervisor
from gpufleet.agent.probe import log_tails

SENT = "2026-01-02 10:00:00 | INFO | model_worker | Send heart beat. Models: ['m']. Semaphore: None. call_ct: 0."


@pytest.mark.parametrize(
    ("line", "is_noise"),
    [
        (SENT, True),
        ("2026-01-02 10:00:00 | INFO | controller | Receive heart beat. http://127.0.0.1:21002", True),
        ('INFO:     127.0.0.1:4 - "POST /receive_heart_beat HTTP/1.1" 200 OK', True),
        ('(APIServer pid=7) INFO:     127.0.0.1:4 - "GET /health HTTP/1.1" 200 OK', True),
        ("srv  log_server_r: done request: GET /health 127.0.0.1 200", True),
        ("srv  log_server_r: done request: GET /health 127.0.0.1 503", False),
        ("2026-01-02 10:00:00 | ERROR | model_worker | heart beat error: refused", False),
        ("2026-01-02 10:00:00 | INFO | controller | Receive unknown heart beat. http://127.0.0.1:21002", False),
        ('INFO:     127.0.0.1:4 - "POST /v1/chat/completions HTTP/1.1" 200 OK', False),
    ],
)
def test_only_heartbeats_that_went_well_are_noise(line, is_noise):
    assert bool(log_tails.HEARTBEAT.search(line)) == is_noise


def test_no_line_is_lost_split_or_repeated_across_a_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(log_tails, "POLL_SECONDS", 0)
    layout = Layout(str(tmp_path), "")
    log, cursors = layout.logs / "w.log", {"w": None}
    for path in (log, Supervisor(layout).definition("w")):
        path.parent.mkdir(parents=True)
        path.touch()

    def after(text):
        with open(log, "a") as file:
            file.write(text)
        tail = log_tails.after(layout, cursors, 2, heartbeats=False)["w"]
        cursors["w"] = tail["cursor"]
        return tail["lines"]

    assert after("1\n2\n3\n" + f"{SENT}\n" * 500) == ["2", "3"]
    assert after(f"4\n{SENT}\n5\n6\nsev") == ["4", "5", "6"]
    with open(log, "a") as file:
        file.write("en\n")
    log.rename(f"{log}.1")
    assert (after("8\n"), after("9\n")) == (["seven", "8"], ["9"])
