"""Which calls a validation and a deploy's gate make, and which they do not."""

import pytest

from gpufleet.plan.health_record import health_of
from gpufleet.snapshot.host import Listener
from gpufleet.validation.registry import load_checks
from tests.fakes import TORCHSERVE, WORKER, FakeFleet, driver, plan_of, sized, three_hosts
from tests.support import ROOT

EMBEDDER = {"name": "e", "model": "org/encoder", "task": "embed"}


@pytest.fixture
def fleet():
    hosts = three_hosts() | {"gpu": {"mii": [WORKER | {"gpu_count": 2}]}}
    hosts["one"]["fastchat_workers"].append(dict(EMBEDDER))
    fabric = {"fabric_manager": {"running": True, "version": "580.95.05"}}
    return FakeFleet(hosts, driver=driver([0, 0], nvlinks=[True] * 12), models=sized(task="generate"), nvidia=fabric)


def actions(fleet, **options):
    findings = fleet.findings(deep=True, **options)
    assert [one for one in findings if one.status not in ("pass", "skip") or one.cause] == []
    return {trial.action for trial in [*fleet.calls.values(), *fleet.trials.values()]}


def ignore(fleet, *checks, hosts=None):
    for name in hosts or fleet.hosts:
        fleet.hosts[name]["ignore_checks"] = list(checks)


CALLS = {
    "fastchat.generate": {"fastchat_tasks.generate", "fastchat.api_stream"},
    "model.embeddings": {"fastchat_tasks.embed", "fastchat.api_embed"},
    "fastchat.controller": {"fastchat.controller"},
    "fastchat.registry": {"fastchat.registry"},
    "fastchat.registry fastchat.worker-address": {"fastchat.registry", "fastchat.worker"},
    "service.running host.ports": {"web.answers"},
    "mii.generate": {"mii.examine"},
    "torchserve.java": {"torchserve.java"},
    "torchserve.snapshot": {"torchserve.snapshots"},
    "torchserve.token torchserve.workers torchserve.predict": {"torchserve.examine"},
    "gpu.compute gpu.p2p": {"compute.gpus"},
    "extensions.build": {"compute.extension"},
    "network.collective": {"collective.all_reduce", "collective.within_host"},
}


@pytest.mark.parametrize("checks", CALLS)
def test_an_ignored_check_makes_no_call(fleet, checks):
    before = actions(fleet)
    assert before == set().union(*CALLS.values())
    ignore(fleet, *checks.split())
    assert before - actions(fleet) == CALLS[checks]


def test_no_check_crashes_or_turns_unknown_because_another_is_ignored(fleet):
    for check in load_checks(ROOT):
        ignore(fleet, check)
        assert actions(fleet)
    ignore(fleet, *load_checks(ROOT))
    assert actions(fleet) == set()


def test_no_product_is_computed_for_the_checks_that_only_rest_on_an_ignored_gpu_compute(fleet):
    ignore(fleet, "gpu.compute")
    actions(fleet)
    assert not [label for _, label in fleet.trials if label.startswith("product")]


def test_the_api_sends_nothing_to_a_model_that_one_workers_host_ignores(fleet):
    ignore(fleet, "fastchat.generate", hosts=["one"])
    assert "fastchat.api_stream" not in actions(fleet)
    assert [key[0] for key in fleet.calls if key[2] == "generate"] == ["two", "gpu"]
    assert "since one ignores this check" in fleet.said("fastchat.generate", limit=["ctl"])


def test_workers_outside_the_limit_are_not_tried_for_an_api_that_ignores_the_check(fleet):
    ignore(fleet, "fastchat.generate", hosts=["ctl"])
    assert "fastchat_tasks.generate" not in actions(fleet, limit=["ctl"])


def test_the_api_sends_nothing_where_a_worker_has_just_failed(fleet):
    fleet.results["one", "w", "generate"] = {"error": "it broke off"}
    fleet.only_fault("fail", "one", "fastchat.generate")
    assert ("ctl", "fastchat-api", "generate model") not in fleet.calls


@pytest.mark.parametrize(("check", "samples", "try_keys"), [("predict", False, True), ("token", True, False)])
def test_torchserve_is_asked_only_for_what_is_not_ignored(fleet, check, samples, try_keys):
    ignore(fleet, f"torchserve.{check}")
    actions(fleet)
    arguments = fleet.calls["two", "ts", "examination"].arguments
    assert (bool(arguments["samples"]["m"]), arguments.get("try_keys", True)) == (samples, try_keys)


def test_an_expired_key_that_may_not_be_renewed_makes_nothing_unknown(fleet):
    ignore(fleet, "torchserve.token")
    fleet.results["two", "ts", "examination"] = {"key_refused": "its key has expired", "expired": True, "models": {}}
    assert actions(fleet)


def test_no_key_goes_to_another_users_program_on_the_management_port():
    fleet = FakeFleet({"h": {"managed": False, "device": "cpu", "torchserve": [TORCHSERVE]}})
    fleet.snapshots["h"].listeners = [
        Listener(address="127.0.0.1", port=port, uid=uid, cwd="/srv", env={}) for port, uid in ((8080, 5), (8081, 6))
    ]
    assert "no key was sent" in fleet.only_fault("fail", "h", "torchserve.token", only="torchserve.predict")
    assert ("h", "ts", "examination") not in fleet.calls


def test_each_worker_is_asked_only_for_its_task(fleet):
    actions(fleet)
    assert {key[1:] for key in fleet.calls if key[0] == "one" and key[2] in ("generate", "embed")} == {
        ("w", "generate"),
        ("e", "embed"),
    }


@pytest.mark.parametrize(
    ("key", "result", "words"),
    [
        (("one", "e", "embed"), {"fault": "a vector has 30522 values"}, "e gives wrong embeddings"),
        (("one", "e", "embed"), {"error": "silent for 60 s"}, "e gives no embeddings"),
        (("one", "e", "embed"), {"task": "generate", "untried": "its task is to generate"}, "is meant to embed"),
        (("ctl", "fastchat-api", "embed encoder"), {"error": "HTTP 500"}, "does not give the embeddings of encoder"),
    ],
)
def test_wrong_embeddings(fleet, key, result, words):
    fleet.results[key] = result
    assert words in fleet.only_fault("fail", key[0], "model.embeddings")


def test_a_worker_that_was_kept_out_for_garbage_is_one_failure(fleet):
    fleet.results["one", "w", "from one"] = {"models": []}
    assert "kept out of the rotation" in fleet.only_fault("fail", "one", "fastchat.registry")
    fleet.results["one", "w", "generate"] = {"text": "!!!!!!!!"}
    fleet.only_fault("fail", "one", "fastchat.generate")


@pytest.mark.parametrize(
    ("host", "service", "check", "judged"),
    [
        ("one", "w", "fastchat.generate", "17"),
        ("one", "e", "model.embeddings", "The cat"),
        ("ctl", "fastchat-api", "fastchat.generate", "'17'"),
        ("gpu", "w", "mii.generate", "17"),
        ("two", "ts", "torchserve.predict", "refuse_nan"),
    ],
)
def test_an_ignored_check_waives_the_gate_visibly(fleet, host, service, check, judged):
    def gate_and_notes():
        plan = fleet.plan()[host]
        notes = [note.check for note in plan.notes if f"does not judge the answers of {service}" in note.message]
        return judged in str(health_of(plan.services)[service]["ready"]), notes

    assert gate_and_notes() == (True, [])
    ignore(fleet, check, hosts=[host])
    assert gate_and_notes() == (False, [check])


def test_a_model_without_a_sample_is_visibly_unjudged():
    service = {"name": "ts", "models": {"m": {"handler": "models/text_classifier.py"}}}
    (note,) = plan_of({"device": "cpu", "torchserve": [service]}).notes
    assert note.message == "a deploy does not judge the answers of m in ts, since it has no sample"


def test_a_workers_settings_do_not_change_when_its_model_arrives():
    host = {"device": "cpu", "fastchat_controller": {}, "fastchat_workers": [WORKER]}
    assert plan_of(host).release == plan_of(host, models=sized(task="embed")).release


def test_mii_refuses_an_embedding_model():
    (problem,) = plan_of({"mii": [WORKER]}, driver=driver(), models=sized(task="embed")).problems
    assert "MII only generates" in problem.message


def test_new_releases_store_the_names_and_arguments_that_earlier_ones_do(fleet):
    fleet.hosts["ctl"]["fastchat_web"] = {}
    services = [service for plan in fleet.plan().values() for service in plan.services]
    calls = [
        call.to_json()
        for one in services
        for call in [*one.spec.readiness_probes(one), one.spec.drain_action(one)]
        if call
    ]
    assert {(call["action"], " ".join(sorted(call["arguments"]))) for call in calls} == {
        ("fastchat.controller", "url"),
        ("fastchat.reaches_controller", "url"),
        ("fastchat_gates.worker", "controller_url flag samples url"),
        ("fastchat_gates.api", "controller_url key models url"),
        ("draining.worker", "controller_url flag url"),
        ("draining.torchserve", "key_file management"),
        ("web.answers", "statuses url"),
        ("torchserve.ready", "key_file management samples url"),
        ("mii.ready", "expect prompt url"),
    }
