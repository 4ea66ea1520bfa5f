"""Which commit each host is to get, and how replicas that differ are named."""

import json

import pytest

from gpufleet.plan.refusals import refusals
from gpufleet.settings import ModelRef
from gpufleet.snapshot.models import ModelState
from tests.fakes import COMMIT, WORKER, FakeFleet

REF, OTHER = ModelRef("org/model", "main"), "b" * 40


@pytest.fixture
def fleet():
    hosts = {name: {"device": "cpu", "fastchat_workers": [dict(WORKER)]} for name in "abc"}
    return FakeFleet({"ctl": {"fastchat_controller": {}}} | hosts)


def lose(fleet, name, commit=None):
    fleet.snapshots[name].models[REF.label] = ModelState(fault="it is missing", replace=True, commit=commit)


def pin(plan, name):
    return plan[name].services[0].pins[REF]


def give_bundle(fleet, name, folder, commit):
    (folder / "bundle.json").write_text(
        json.dumps({"format": 1, "models": {REF.label: {"commit": commit, "files": {}}}})
    )
    fleet.hosts[name]["bundle"] = str(folder)


def test_the_replica_that_differs_is_named(fleet):
    assert fleet.said("model.commit", limit=["a"]) == f"pass: w: org/model@main is at commit {COMMIT}, as on 2 more"
    fleet.snapshots["b"].models[REF.label].commit = OTHER
    assert f"is at commit {OTHER}, but at {COMMIT} on a, c" in fleet.only_fault(
        "fail", "b", "model.commit", only="model"
    )
    del fleet.hosts["c"], fleet.snapshots["c"]
    assert [one.host for one in fleet.findings(only="model.commit") if one.status == "fail"] == ["a", "b"]


def test_a_new_replica_gets_the_others_commit_and_a_restored_one_its_own(fleet):
    lose(fleet, "a")
    assert (pin(fleet.plan(), "a").commit, fleet.plan()["a"].problems) == (COMMIT, [])
    lose(fleet, "a", OTHER)
    assert (pin(fleet.plan(), "a").commit, fleet.plan()["a"].problems) == (OTHER, [])


def test_a_new_replica_is_refused_while_the_others_differ(fleet):
    lose(fleet, "a")
    fleet.snapshots["b"].models[REF.label].commit = OTHER
    (problem,) = fleet.plan()["a"].problems
    assert f"{OTHER} on b; {COMMIT} on c" in problem.message
    fleet.hosts["a"]["ignore_checks"] = ["model.commit"]
    assert not fleet.plan()["a"].problems


@pytest.mark.parametrize("own", [None, COMMIT])
def test_a_bundle_with_another_commit_is_refused(fleet, tmp_path, own):
    lose(fleet, "a", own)
    give_bundle(fleet, "a", tmp_path, OTHER)
    (problem,) = fleet.plan()["a"].problems
    assert (problem.check, f'"revision": "{COMMIT}"' in problem.fix) == ("model.commit", True)
    assert problem in refusals(fleet.changes("a"))
    give_bundle(fleet, "a", tmp_path, COMMIT)
    assert not fleet.plan()["a"].problems


def test_new_hosts_that_download_get_the_commit_of_one_that_has_a_bundle(fleet, tmp_path):
    for name in "abc":
        lose(fleet, name)
    give_bundle(fleet, "c", tmp_path, OTHER)
    assert [pin(fleet.plan(), name).commit for name in "abc"] == [OTHER] * 3


def test_a_silent_replica_is_a_note_when_no_other_can_tell(fleet):
    lose(fleet, "a")
    del fleet.snapshots["b"]
    assert not fleet.plan()["a"].notes
    del fleet.snapshots["c"]
    assert "another commit than on b, c" in fleet.plan()["a"].notes[0].message
