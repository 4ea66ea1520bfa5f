import pytest

from gpufleet.agent.core.disk import digest_of
from gpufleet.services.fastchat import FROM
from gpufleet.snapshot.host import Listener
from tests.fakes import TORCHSERVE, WORKER, FakeFleet

DROPPED = {"error": "no connection"}


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({}, "is stopped"),
        ({"state": "restarting", "uptime": None, "exits": ["status=1"] * 3}, "keeps exiting"),
        ({"state": "running", "uptime": 4, "exits": ["SIGKILL"]}, "died (SIGKILL)"),
        ({"state": "running"}, "does not listen on port 21002"),
    ],
)
def test_a_service_that_is_down(fake, state, words):
    fake.stop("one", "w", **state)
    assert words in fake.only_fault("fail", "one", "service.running")


def test_a_frozen_api(fake):
    fake.results["ctl", "fastchat-api", "answers"] = {"error": "silent for 5 s"}
    fake.only_fault("fail", "ctl", "service.running")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"digest": "older"}, "settings have changed"),
        ({"files": {}}, "start_fastchat.py was edited"),
        ({"definition": "[Unit]"}, "systemd file was edited"),
        ({"enabled": False}, "at boot"),
        ({"stale_secrets": ["api_key"]}, "api_key has changed"),
        ({"env": {"A": "b"}}, "runs with another PATH"),
        ({"env": {"A": "b"}, "overrides": ["/site.conf"]}, "/site.conf changes its PATH"),
    ],
)
def test_settings_that_differ(fake, change, words):
    services = fake.snapshots["one"].services
    services["w"] = services["w"].model_copy(update=change)
    assert words in fake.only_fault("fail", "one", "service.config")


@pytest.mark.parametrize(
    ("files", "change", "status", "words"),
    [
        ({}, {}, "warn", "the launcher of another version"),
        ({}, {"enabled": False}, "fail", "at boot"),
        ({"config.properties": "a=b"}, {}, "fail", "settings have changed"),
    ],
)
def test_a_service_with_an_earlier_launcher(fake, files, change, status, words):
    services, files = fake.snapshots["one"].services, {"start_fastchat.py": "earlier", **files}
    change = change | {"files": files, "digest": digest_of([services["w"].definition, files])}
    services["w"] = services["w"].model_copy(update=change)
    assert words in fake.only_fault(status, "one", "service.config")


def test_a_service_that_left_the_inventory(fake):
    del fake.hosts["two"]["torchserve"]
    assert "ts is installed, but is not in the inventory" in fake.only_fault("fail", "two", "service.config")


def test_a_worker_that_waits_for_a_blocked_controller(fake):
    fake.stop("one", "w", state="running")
    fake.results["one", "w", "controller"] = DROPPED
    fake.only_fault("fail", "one", "fastchat.controller")


def test_a_controller_that_nobody_reaches_is_blamed_once(fake):
    fake.results["one", "w", "controller"] = fake.results["two", "w", "controller"] = DROPPED
    assert "no other host reaches" in fake.only_fault("fail", "ctl", "fastchat.controller")


def test_a_worker_that_its_controller_cannot_reach(fake):
    fake.results["one", "w", "from ctl"] = DROPPED
    fake.results["ctl", "fastchat-api", "generate model"] = {"untried": "no connection"}
    fake.only_fault("fail", "one", "fastchat.worker-address")


def test_an_unmanaged_worker_that_advertises_localhost():
    fleet = FakeFleet(
        {"ctl": {"fastchat_controller": {}}, "old": {"managed": False, "device": "cpu", "fastchat_workers": [WORKER]}}
    )
    command = ["python", "-m", "fastchat.serve.model_worker", "--host", "0.0.0.0"]
    fleet.snapshots["old"].listeners = [
        Listener(address="0.0.0.0", port=21002, uid=1, command=command, env={}, limits={})
    ]
    said = fleet.only_fault("fail", "old", "fastchat.worker-address", only="fastchat,service")
    assert "--worker-address http://192.0.2.2:21002" in said


def test_a_worker_that_is_not_registered(fake):
    fake.results["ctl", "fastchat-controller", "registry"] = {"workers": {"http://192.0.2.2:21002": ["w", "model"]}}
    fake.only_fault("fail", "two", "fastchat.registry")


def test_a_worker_that_its_controller_passes_over(fake):
    fake.results["ctl", "fastchat-controller", "registry"] = {"silent": ["http://192.0.2.3:21002"]}
    assert "passes it over" in fake.only_fault("warn", "two", "fastchat.registry")


def test_a_workers_template_is_named_and_a_broken_one_warns(fake):
    key = "one", "w", FROM.of("one").name
    fake.results[key] = {"template": "FastChat's template one_shot"}
    assert "pass: w is registered for w, model, and prompts chats by FastChat's" in fake.said("fastchat.registry")
    fake.results[key] |= {"template_fault": "the model's chat template fails"}
    assert "one_shot: the model's chat template fails" in fake.only_fault("warn", "one", "fastchat.registry")


def test_a_silent_hosts_worker_is_no_stranger_but_another_is(fake):
    del fake.snapshots["one"]
    workers = {f"http://192.0.2.{number}:21002": ["w", "model"] for number in (2, 3)}
    fake.results["ctl", "fastchat-controller", "registry"] = {"workers": workers}
    fake.only_fault("fail", "one", "host.reachable")
    workers["http://192.0.2.9:1"] = ["other"]
    assert [found.status for found in fake.findings(["ctl"], "fastchat.registry")] == ["skip", "fail"]


def test_a_stock_controller_is_judged_by_its_models(fake):
    fake.results["ctl", "fastchat-controller", "registry"] = {"workers": None}
    fake.only_fault("unknown", "ctl", "fastchat.registry")
    fake.results["ctl", "fastchat-controller", "registry"] |= {"models": ["w", "model", "other"]}
    fake.only_fault("fail", "ctl", "fastchat.registry")


@pytest.mark.parametrize("text", ["", "!!!!!!", "\ufffd\ufffd", "17 17 17 17 17 17 17", " ostrich veil Quadr"])
def test_garbage(fake, text):
    fake.results["one", "w", "generate"] = {"text": text}
    assert "garbage" in fake.only_fault("fail", "one", "fastchat.generate")


def test_a_model_can_have_its_own_sample(fake):
    fake.hosts["one"]["fastchat_workers"][0]["sample"] = {"prompt": "你好"}
    fake.results["one", "w", "generate"] = {"text": "世界"}
    assert [finding.status for finding in fake.findings(["one"], "fastchat.generate")] == ["pass"]


def test_an_api_that_breaks_the_streams_of_good_workers(fake):
    fake.results["ctl", "fastchat-api", "generate model"] = {"error": "the stream ended with no [DONE]"}
    fake.only_fault("fail", "ctl", "fastchat.generate")


def model(**changes):
    return {"models": {"m": {"registered": True, "wanted": 1, "workers": ["READY"]} | changes}}


@pytest.mark.parametrize(
    ("label", "result", "status", "check"),
    [
        ("java", {"major": 11}, "fail", "torchserve.java"),
        ("examination", {"key_refused": "it refuses the key", "models": {}}, "fail", "torchserve.token"),
        ("examination", {"renewed": ["inference"]}, "warn", "torchserve.token"),
        ("examination", {"open": True}, "warn", "torchserve.token"),
        ("examination", model(registered=False, workers=[]), "fail", "torchserve.workers"),
        ("examination", model(wanted=2, workers=["READY", "UNLOADING"]), "fail", "torchserve.workers"),
        ("examination", model(prediction={"error": "HTTP 503"}), "fail", "torchserve.predict"),
    ],
)
def test_torchserve(fake, label, result, status, check):
    fake.results["two", "ts", label] = result
    fake.only_fault(status, "two", check)


def test_a_model_with_no_sample_does_not_pass(fake):
    fake.hosts["two"]["torchserve"][0]["models"] = {"m": {"handler": "models/text_classifier.py"}}
    fake.only_fault("unknown", "two", "torchserve.predict")


def test_a_snapshot_that_overrides_the_config(fake):
    fake.results["two", "ts", "snapshots"] = {"files": ["20240101-shutdown.cfg"]}
    assert [finding.status for finding in fake.findings(["two"], "torchserve.snapshot")] == ["pass"]
    fake.snapshots["two"].listeners[-1].command = ["java"]
    fake.only_fault("fail", "two", "torchserve.snapshot")


@pytest.mark.parametrize(
    ("keys", "count", "words"),
    [
        ({"workers": [2, 3]}, 2, None),
        ({"workers": [2, 3]}, 3, None),
        ({"workers": [2, 3]}, 4, "4 workers, not the inventory's 2 to 3"),
        ({"workers": 2}, 1, "1 workers, not the inventory's 2"),
        ({"config": {"batchSize": 4}}, 1, None),
        ({"config": {"batchSize": 8}}, 1, "batchSize 4, not the inventory's 8"),
    ],
)
def test_a_model_that_torchserve_runs_otherwise_than_the_inventory_says_is_a_warning(fake, keys, count, words):
    fake.hosts["two"]["torchserve"][0]["models"] = {"m": TORCHSERVE["models"]["m"] | keys}
    fake = FakeFleet(fake.hosts)
    served = {"registered": True, "wanted": count, "workers": ["READY"] * count, "settings": {"batchSize": 4}}
    fake.results["two", "ts", "examination"] = {"models": {"m": served | {"prediction": {"error": None}}}}
    if words:
        assert words in fake.only_fault("warn", "two", "torchserve.workers")
    else:
        assert f"pass: ts: {count} of {count} workers of m are READY" in fake.said("torchserve.workers")


def test_a_torchserve_that_has_lost_its_api_key_fails(fake):
    fake.results["two", "ts", "examination"] = {"replaced": True}
    assert "invoke restart" in fake.only_fault("fail", "two", "torchserve.token")


def test_a_port_that_is_not_deployed_yet_says_to_deploy(fake):
    fake.hosts["two"]["torchserve"][0]["port"] = 9000
    assert "invoke deploy" in fake.only_fault("fail", "two", "service.running")


def test_a_controllers_host_that_is_cut_off_is_one_failure(fake):
    for host in ("one", "two"):
        fake.results[host, "w", "controller"] = fake.results[host, "w", "from ctl"] = DROPPED
    fake.only_fault("fail", "ctl", "fastchat.controller")


def test_a_host_in_maintenance_excuses_one_entry_only(fake):
    fake.hosts["one"]["maintenance"] = True
    del fake.snapshots["one"]
    workers = {f"http://192.0.2.{number}:21002": ["w", "model"] for number in (2, 3, 9)}
    fake.results["ctl", "fastchat-controller", "registry"] = {"workers": workers}
    fake.only_fault("fail", "ctl", "fastchat.registry")


def test_the_api_is_not_blamed_for_a_worker_outside_the_limit(fake):
    fake.results["one", "w", "generate"] = fake.results["ctl", "fastchat-api", "generate model"] = {"error": "NaN"}
    assert "one, which it depends on" in fake.only_fault("fail", "ctl", "fastchat.generate", limit=["ctl"])


def test_an_api_that_is_open_in_fact_is_a_warning(fake):
    fake.results["ctl", "fastchat-api", "answers"] = {"status": 405}
    fake.snapshots["ctl"].listeners[1].address = "0.0.0.0"
    assert "with no key" in fake.only_fault("warn", "ctl", "host.ports")


def test_a_secret_that_was_not_compared_does_not_pass(fake):
    fake.hosts["ctl"]["fastchat_api"] = {"api_key": {"env": "NOT_SET_HERE"}}
    FakeFleet(fake.hosts).only_fault("unknown", "ctl", "service.config")


def test_the_calls_grow_with_the_workers_and_not_with_their_square():
    def calls(count):
        front = {"ctl": {"fastchat_controller": {}, "fastchat_api": {}}}
        node = {"device": "cpu", "fastchat_workers": [WORKER | {"task": "generate"}]}
        fleet = FakeFleet(front | {f"h{one}": node for one in range(count)})
        fleet.findings()
        return len(fleet.validation.results)

    assert calls(40) - calls(20) == 2 * (calls(20) - calls(10)) == 20 * 4
