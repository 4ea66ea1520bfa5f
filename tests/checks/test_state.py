"""host.state, and checks that are themselves at fault."""

import pytest

from gpufleet.errors import UsageError
from gpufleet.plan.refusals import refusals
from gpufleet.snapshot.records import HostState
from gpufleet.validation.registry import load_checks
from gpufleet.validation.repairs import plan_repairs
from tests.support import ROOT


def test_a_damaged_record_fails_and_is_fixed_without_a_deploy(fake):
    fake.snapshots["one"].state = HostState(faults=[{"part": "history", "message": "history.json is damaged"}])
    assert "invoke repair" in fake.only_fault("fail", "one", "host.state")
    repairs = plan_repairs("one", fake.findings(["one"]), fake.validation)
    assert (repairs.steps, repairs.deploying) == (["fix its records: history.json is damaged"], False)


def test_a_lost_verdict_is_left_to_onboarding(fake):
    fake.snapshots["one"].state = HostState(faults=[{"part": "acceptance", "message": "it is damaged"}])
    assert "invoke onboard one" in fake.only_fault("fail", "one", "host.state")


def test_a_foreign_prefix_is_one_finding(fake):
    fake.snapshots["two"].state = HostState(refusal=("it was deployed from another workspace", "Use that."))
    fake.hosts["two"]["torchserve"] = []
    fake.only_fault("fail", "two", "host.state")


def test_a_built_in_check_that_crashes_fails(fake, monkeypatch):
    monkeypatch.setattr(load_checks(ROOT)["host.disk"], "on_host", lambda host: host.fault(host.name, "host.dsik"))
    assert "KeyError" in fake.only_fault("fail", "one", "host.disk", limit=["one"])


def test_a_wrong_name_in_reads_is_an_error_when_checks_load(tmp_path):
    (tmp_path / "checks").mkdir()
    text = "from gpufleet.validation import check\nx = check('site.x', reads=['model'])(lambda host: None)"
    (tmp_path / "checks/site.py").write_text(text)
    with pytest.raises(UsageError, match=r"reads the unknown part 'model'\. Did you mean 'models'"):
        load_checks(tmp_path)


@pytest.mark.parametrize(
    ("host", "key", "typed"),
    [
        ("one", "fastchat_workers", "fastchat_model_workers"),
        ("two", "torchserve", "serving"),
        ("ctl", "fastchat_api", "fastchat_openai_api"),
    ],
)
def test_a_wrong_key_removes_no_service(fake, host, key, typed):
    fake.hosts[host][typed] = fake.hosts[host][key]
    assert (refusals(fake.changes(host)), "looks like services" in fake.changes(host).notes[-1].message) == (
        [],
        True,
    )
    del fake.hosts[host][key]
    (refusal,) = refusals(fake.changes(host))
    assert ("would be removed" in refusal.message, f"Did you mean {key!r}" in refusal.fix) == (True, True)
    fake.hosts[host]["own_keys"] = [typed]
    assert refusals(fake.changes(host)) == []
