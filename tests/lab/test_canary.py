"""A release whose services come up, and answer wrongly, gets no further than the canary."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.fleet import MODEL, SMOLLM, write_echo_archive

pytestmark = [pytest.mark.lab, pytest.mark.stack]

GOOD = f"/opt/gpufleet/models/HuggingFaceTB--{MODEL}/{SMOLLM['revision']}/{MODEL}"
BAD = f"/srv/nan/{MODEL}"
# The header stays, so the file is whole. Every weight becomes NaN.
SPOIL = f"""
data = open("{GOOD}/model.safetensors", "rb").read()
start = 8 + int.from_bytes(data[:8], "little")
open("{BAD}/model.safetensors", "wb").write(data[:start] + b"\\xff" * (len(data) - start))
"""
NAN_HANDLER = """\
def handle(requests, context):
    return requests and [{"echo": float("nan")} for request in requests]
"""


def releases(fleet):
    return {name: host.sh("readlink /opt/gpufleet/current") for name, host in fleet.hosts.items()}


def test_nan_weights_reach_one_host_and_no_client_and_are_rolled_back(fleet):
    before, pids, answers = releases(fleet), fleet.pids(), {fleet.continuation()}
    with fleet.edited() as inventory, ThreadPoolExecutor() as pool:
        for name in ("one", "two"):
            fleet.hosts[name].sh(f"mkdir -p /srv/nan && cp -r {GOOD} /srv/nan && python3 -", input=SPOIL)
            # Far beyond the deploy's own deadline: a wrong answer must end the wait.
            inventory[name]["fastchat_workers"][0] |= {"model": BAD, "revision": "main", "start_timeout": 7200}
        fleet.workspace.write(inventory)
        since = fleet.ctl.sh("date +@%s")
        deploy = pool.submit(fleet.pyinfra, "serve", "-y", status=1)
        while not deploy.done():
            answers.add(fleet.continuation())
            time.sleep(1)
    said = deploy.result().text
    assert "answers with garbage" in said
    assert "It is rolled back" in said
    assert (releases(fleet), fleet.restarted_since(pids), len(answers)) == (before, {"w1"}, 1)
    log = fleet.one.sh(f"journalctl -u gpufleet-w1 --since {since} --no-pager")
    bad_run = next(run for run in log.split("gpufleet: starting") if BAD in run)
    assert bad_run.count("POST /worker_generate") == 1, "the gate's request is the only one"
    assert [chunk.choices[0].delta.content for chunk in fleet.chat("w1", max_tokens=4)][1]
    for host in (fleet.one, fleet.two):
        host.sh("rm -r /srv/nan")


def test_a_prediction_with_nan_is_rolled_back(fleet):
    before = releases(fleet)
    write_echo_archive(fleet.workspace.path / "models/nan.mar", NAN_HANDLER)
    with fleet.edited() as inventory:
        inventory["two"]["torchserve"][1]["models"]["echo"]["archive"] = "models/nan.mar"
        fleet.workspace.write(inventory)
        said = fleet.pyinfra("serve", "-y", "--limit", "two", status=1).text
    assert "which holds NaN" in said
    assert releases(fleet) == before


@pytest.mark.slow
def test_an_api_that_breaks_streams_is_rolled_back(fleet):
    before = releases(fleet)
    with fleet.edited() as inventory:
        inventory["ctl"]["fastchat_api"]["env"] = {"FASTCHAT_WORKER_API_TIMEOUT": "0"}
        fleet.workspace.write(inventory)
        said = fleet.pyinfra("serve", "-y", "--limit", "ctl", status=1).text
    assert f"through it, {MODEL} does not finish a stream" in said
    assert releases(fleet) == before
    assert [chunk.choices[0].delta.content for chunk in fleet.chat(max_tokens=4)][1]
