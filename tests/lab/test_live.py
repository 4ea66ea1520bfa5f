"""Changing, draining and onboarding real workers under a steady stream of requests."""

import json
import re
import threading
import time
from contextlib import contextmanager

import pytest

from tests.lab.fleet import MODEL, ONE_THREAD
from tests.support import having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

LONGEST_SECONDS = 1500


@contextmanager
def no_request_is_lost(fleet):
    """Two clients stream answers. A third lists the models, which makes the controller ask every worker anew."""
    done, answered, lost = threading.Event(), [], []

    def stream():
        assert "3" in fleet.continuation()
        answered.append(1)

    def list_models():
        assert MODEL in [model.id for model in fleet.client().models.list()]

    def repeat(request):
        deadline = time.monotonic() + LONGEST_SECONDS
        while not done.wait(1) and time.monotonic() < deadline:
            try:
                request()
            except Exception as error:
                lost.append(repr(error))

    threads = [threading.Thread(target=repeat, args=(request,)) for request in (stream, stream, list_models)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    print(f"{len(answered)} answered, {len(lost)} lost")
    assert not lost
    assert len(answered) > 5


def test_a_rolling_change_of_two_workers_loses_no_request(fleet):
    before = fleet.pids()
    for host in ("one", "two"):  # for good, which spares the way back
        fleet.inventory[host]["fastchat_workers"][0]["env"] = ONE_THREAD | {"NOTE": "changed"}
    fleet.workspace.write(fleet.inventory)
    with no_request_is_lost(fleet):
        output = fleet.pyinfra("serve", "-y").text
    assert fleet.restarted_since(before) == {"w1", "w2"}
    assert output.index("draining w1") < output.index("w1 answers") < output.index("draining w2")


@pytest.mark.slow
def test_a_broken_worker_goes_back_and_loses_no_request(fleet):
    with fleet.edited(deploy_afterwards=False) as inventory, no_request_is_lost(fleet):
        for host in ("one", "two"):
            inventory[host]["fastchat_workers"][0]["env"] = ONE_THREAD | {"PYTHONPATH": "/srv/broken"}
        fleet.one.write("/srv/broken/torch.py", "raise RuntimeError('CUDA error: invalid device ordinal')")
        fleet.workspace.write(inventory)
        output = fleet.invoke("deploy", status=1).text
    assert "the log of w1 shows gpu.ids" in output
    assert "draining w2" not in output
    fleet.assert_healthy()


@pytest.mark.slow
def test_two_workers_on_one_host_take_turns_and_maintenance_drains_the_other_host(fleet):
    with fleet.edited() as inventory, no_request_is_lost(fleet):
        workers = inventory["one"]["fastchat_workers"]
        workers.append(workers[0] | {"name": "w3"})
        inventory["two"]["maintenance"] = True
        fleet.workspace.write(inventory)
        output = fleet.pyinfra("serve", "-y").text
        assert output.index("w3 answers") < re.search("draining .*w2", output).start()
        assert fleet.two.sh("pgrep -u gpufleet", status=1) == ""
        assert not having("fail", fleet.validate("--only", "fastchat.registry"))

        before = fleet.pids()
        for worker in workers:
            worker["args"] = ["--stream-interval", "1"]
        fleet.workspace.write(inventory)
        fleet.pyinfra("serve", "-y")
        assert fleet.restarted_since(before) == {"w1", "w3"}
        fleet.invoke("rollback")


def test_a_worker_joins_only_after_its_deep_checks(fleet):
    with fleet.edited(deploy_afterwards=False) as inventory:
        inventory["one"]["maintenance"] = True
        fleet.workspace.write(inventory)
        fleet.pyinfra("serve", "-y")
    # A minute of compiling, which test_gpu_suite.py has.
    fleet.workspace.write(fleet.inventory | {"one": fleet.inventory["one"] | {"ignore_checks": ["extensions.build"]}})
    with fleet.running("gpufleet", "onboard", "one", until="running the deep checks") as process:
        assert "w1" not in [model.id for model in fleet.client().models.list()]
        output = process.communicate(timeout=1200)[0]
    assert process.returncode == 0, output
    report = json.loads((fleet.workspace.path / "acceptance/one.json").read_text())
    passed = {check for _, check in having("pass", report["findings"])}
    assert {"fastchat.registry", "fastchat.generate"} <= passed
    assert any(finding["message"].endswith("and import") for finding in report["findings"])
    assert list(fleet.chat("w1", max_tokens=2))
