import pytest

from gpufleet.errors import UsageError
from gpufleet.report.reference import reference
from gpufleet.validation.findings import all_well
from gpufleet.validation.registry import load_checks, select_checks
from tests.fakes import ENGINE_CHECKS, MACHINE_CHECKS, WORKER, FakeFleet, bare, driver, sized, three_hosts
from tests.support import ROOT

SITE_CHECK = """
from gpufleet.validation import check, fail

@check({id!r})
def site(host):
    yield fail({message}, fix="Fix it.")
"""


def with_site_check(folder, check_id="site.rack", message="host.name"):
    (folder / "checks").mkdir()
    (folder / "checks/site.py").write_text(SITE_CHECK.format(id=check_id, message=message))
    return folder


def test_every_check_passes_on_a_healthy_fleet():
    hosts = three_hosts() | {"gpu": {"mii": [WORKER | {"gpu_count": 2}]}}
    hosts["one"]["fastchat_workers"].append({"name": "e", "model": "org/encoder", "task": "embed"})
    switched = {"fabric_manager": {"running": True, "version": "580.95.05"}}
    fleet = FakeFleet(hosts, driver=driver([0, 0], nvlinks=[True] * 12), models=sized(), nvidia=switched)
    fleet.groups = {"nodes": ["one", "two"]}
    findings = fleet.findings(deep=True)
    passed = {finding.check for finding in findings if finding.status == "pass"}
    assert passed == set(load_checks(ROOT)) - ENGINE_CHECKS - MACHINE_CHECKS
    assert {finding.status for finding in findings} == {"pass", "skip"}
    assert {(one.host, one.check) for one in findings} == {
        (host, check) for host in hosts for check in load_checks(ROOT)
    }
    assert not [finding for finding in findings if finding.cause]


def test_the_reference_page_is_not_stale():
    assert (ROOT / "docs/check-reference.md").read_text() == reference(), "Run: python -m gpufleet.report.reference"


@pytest.mark.parametrize("host", ["ctl", "one"])
def test_a_silent_host_is_one_finding(fake, host):
    del fake.snapshots[host]
    fake.only_fault("fail", host, "host.reachable")


def test_a_host_that_was_never_deployed_is_one_finding(fake):
    fake.snapshots["two"] = bare(3)
    fake.results["two", "ts", "java"] = {"error": "cannot run java"}
    assert "invoke deploy --limit two" in fake.only_fault("fail", "two", "stack.packages")


def test_a_host_that_cannot_take_its_plan_is_one_finding(fake):
    fake.hosts["one"]["device"] = "cuda"
    assert "no usable GPU" in fake.only_fault("fail", "one", "driver.module")


def test_two_causes_are_two_failures(fake):
    fake.stop("one", "w")
    fake.stop("two", "ts")
    assert [finding.host for finding in fake.findings() if finding.status == "fail"] == ["one", "two"]


def test_narrowing_does_not_hide_the_cause(fake):
    fake.stop("ctl", "fastchat-controller")
    fake.only_fault("fail", "ctl", "service.running", only="fastchat.registry")
    assert "ctl, which it depends on" in fake.only_fault("fail", "one", "fastchat.controller", limit=["one"])
    assert all_well(fake.findings(only="host.disk"), strict=True)


def test_a_part_that_was_not_read_never_passes(fake):
    fake.snapshots["one"].errors = {"disks": "no result within 21 s"}
    fake.only_fault("unknown", "one", "host.disk")
    assert all_well(fake.findings(), strict=False)
    assert not all_well(fake.findings(), strict=True)


def test_an_ignored_check_is_skipped(fake):
    fake.snapshots["one"].disks[0].free = 0
    fake.hosts["one"]["ignore_checks"] = ["host.disk", "driver.persistence"]
    assert [finding.status for finding in fake.findings(["one"], "host.disk")] == ["skip"]


def test_a_host_in_maintenance_is_skipped_and_not_missed(fake):
    fake.hosts["one"]["maintenance"] = True
    del fake.snapshots["one"]
    assert {finding.status for finding in fake.findings(["one"])} == {"skip"}
    assert all_well(fake.findings(), strict=True)


def test_only_takes_ids_and_prefixes():
    checks = load_checks(ROOT)
    assert select_checks(checks, "host.disk, service") == {
        "host.disk",
        "service.running",
        "service.config",
        "service.replicas",
    }
    with pytest.raises(UsageError, match="Did you mean 'fastchat'"):
        select_checks(checks, "fastcat")


def test_a_workspace_adds_checks(tmp_path):
    assert FakeFleet({"h": {"device": "cpu"}}, with_site_check(tmp_path)).only_fault("fail", "h", "site.rack")[0] == "h"


def test_a_check_that_raises_is_unknown(tmp_path):
    fleet = FakeFleet({"h": {"device": "cpu"}}, with_site_check(tmp_path, message="1 / 0"))
    assert "ZeroDivisionError" in fleet.only_fault("unknown", "h", "site.rack")


def test_an_id_used_twice_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"host\.disk is used twice"):
        load_checks(with_site_check(tmp_path, "host.disk"))


@pytest.mark.parametrize(
    ("statement", "status"),
    [("return fail('m', 'f')", "fail"), ("yield 'text'", "unknown"), ("return False", "unknown")],
)
def test_a_check_that_does_not_yield_findings(tmp_path, statement, status):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/site.py").write_text(
        SITE_CHECK.format(id="site.x", message="1").partition("yield")[0] + statement
    )
    FakeFleet({"h": {"device": "cpu"}}, tmp_path).only_fault(status, "h", "site.x")


def test_checks_that_need_each_other_are_an_error(tmp_path):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/site.py").write_text(
        SITE_CHECK.format(id="site.x", message="1").replace("')", "', needs=['site.x'])")
    )
    with pytest.raises(UsageError, match="need each other"):
        load_checks(tmp_path)


def test_a_sites_finding_becomes_text_and_shows_no_token(tmp_path):
    fleet = FakeFleet({"h": {"device": "cpu"}}, with_site_check(tmp_path, message="['hf_' + 'x' * 30]"))
    assert fleet.only_fault("fail", "h", "site.rack").startswith("['hf_***']")
