"""The trials that checks bring, and which of them run at the same time."""

import pytest

from gpufleet.errors import UsageError
from gpufleet.validation.registry import load_checks
from tests.fakes import FakeFleet, driver, sized, workers

TIMED = """
from gpufleet.agent.trials import shell
from gpufleet.services.base import Label, trial
from gpufleet.validation import check, ok

def trials(host):
    for name, alone in (("first", True), ("a", False), ("second", True), ("b", False)):
        yield trial(shell.run, host.host.name, Label(name), alone=alone)(command=[name], timeout=5)

@check("site.timed", trials=trials, {options})
def timed(host):
    yield ok(host.result(host.name, Label("second"))["output"])
"""


def timed(folder, options=""):
    (folder / "checks").mkdir()
    (folder / "checks/site.py").write_text(TIMED.format(options=options))
    return folder


def rounds(fleet, **options):
    fleet.findings(**options)
    return [sorted(f"{trial.on} {trial.label.name.split()[0]}" for trial in trials) for trials in fleet.rounds]


def test_a_trial_that_runs_alone_shares_its_round_only_with_other_hosts(tmp_path):
    fleet = FakeFleet({"x": {"device": "cpu"}, "y": {"device": "cpu"}}, timed(tmp_path))
    assert rounds(fleet, only="site") == [
        ["x a", "x b", "y a", "y b"],
        ["x first", "y first"],
        ["x second", "y second"],
    ]
    fleet.results["x", "second"] = {"output": "3 s"}
    assert fleet.said("site.timed", limit=["x"]) == "pass: 3 s"
    assert rounds(fleet, only="host.disk") == []


def test_a_deep_checks_trials_are_made_only_with_deep(tmp_path):
    fleet = FakeFleet({"x": {"device": "cpu"}}, timed(tmp_path, "deep=True"))
    assert (len(rounds(fleet, only="site")), len(rounds(fleet, only="site", deep=True))) == (0, 3)


@pytest.mark.parametrize(
    ("options", "words"), [("reads=['model']", "'models'"), ("consults=['gpu.comput']", "compute")]
)
def test_a_mistyped_name_is_an_error_when_checks_load(tmp_path, options, words):
    with pytest.raises(UsageError, match=f"Did you mean .*{words}"):
        load_checks(timed(tmp_path, options))


def test_a_validation_has_two_rounds_and_each_check_that_starts_torch_has_its_own():
    hosts = {"h": workers({"gpu_count": 2}) | {"fastchat_api": {}}}
    fleet = FakeFleet(hosts, driver=driver([0, 0]), models=sized(task="generate"))
    assert len(rounds(fleet)) == 2
    torch = [["h all-reduce"], ["h copies"], ["h extension"], ["h product", "h product"]]
    assert sorted(rounds(fleet, deep=True)[2:]) == torch


@pytest.mark.parametrize("only", ["gpu.p2p", "extensions.build", "network.collective"])
def test_the_products_are_tried_for_each_check_that_may_blame_them(only):
    assert ["h product"] in rounds(FakeFleet({"h": {}}, driver=driver()), only=only, deep=True)
