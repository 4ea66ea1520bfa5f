"""What a site's checks are given, and what they can report."""

import dataclasses
import json
import re

import pytest

from gpufleet import validation
from gpufleet.report.findings import findings_document
from gpufleet.snapshot.hardware import Driver
from gpufleet.snapshot.records import Acceptance
from gpufleet.validation import Finding, Host, Measurement, ok
from tests.fakes import WORKER, FakeFleet, driver, sized, workers
from tests.support import ROOT

MANUAL = (ROOT / "docs/checks.md").read_text().partition("## Your own checks")[2]
CPU = {"device": "cpu"}


def workspace(folder, source):
    (folder / "checks").mkdir()
    (folder / "checks/site.py").write_text(f"from gpufleet.validation import *\n{source}")
    return folder


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """A workspace with the manual's examples."""
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    return workspace(tmp_path_factory.mktemp("manual"), "\n".join(examples))


def test_the_manuals_check_with_a_command(manual):
    fleet = FakeFleet({"h": CPU}, manual)
    fleet.results["h", "command site.mount"] = {"output": "/\n/data\n"}
    assert fleet.said("site.mount") == "pass: The data volume is mounted."
    fleet.hosts["h"] = CPU | {"mount": "/weights"}
    assert fleet.said("site.mount") == "fail: /weights is not mounted"


def test_the_manuals_check_of_gpus_reports_its_numbers(manual):
    fleet = FakeFleet({"h": workers({"gpus": [0]})}, manual, driver=driver([0, 5, 9000]), models=sized())
    findings = findings_document(fleet.findings(only="site.idle-gpus"), True)["findings"]
    assert [(one["status"], one["measurements"]) for one in findings] == [
        ("pass", [{"name": "used", "value": 5, "unit": "MiB", "labels": {"gpu": "1"}}]),
        ("warn", [{"name": "used", "value": 9000, "unit": "MiB", "labels": {"gpu": "2"}}]),
    ]


@pytest.mark.parametrize("errors", [{}, {"driver": "no result within 21 s"}])
def test_gpus_that_could_not_be_read_do_not_pass_for_none(manual, errors):
    fleet = FakeFleet({"h": {}}, manual, driver=driver())
    fleet.snapshots["h"].driver, fleet.snapshots["h"].errors = Driver(error="it hangs", fault="silent"), errors
    assert fleet.said("site.idle-gpus").startswith("unknown: ")
    assert FakeFleet({"h": CPU}, manual).said("site.idle-gpus").startswith("pass: ")


def test_the_manuals_check_of_a_group(manual):
    fleet = FakeFleet({name: {} for name in ("a", "b", "odd", "silent", "alone")}, manual, driver=driver())
    fleet.groups = {"nodes": ["silent", "a", "b", "odd"], "again": ["b", "odd"], "own": ["alone", "silent"]}
    fleet.snapshots["odd"].driver.version = "580.65.06"
    del fleet.snapshots["silent"]
    found = [one for one in fleet.findings(only="site.same-driver") if one.check == "site.same-driver"]
    statuses = [("a", "pass"), ("b", "pass"), ("odd", "fail"), ("silent", "skip"), ("alone", "skip")]
    assert [(one.host, one.status) for one in found] == statuses
    assert found[2].message == "odd has driver 580.65.06, and a has 580.95.05"


@pytest.mark.parametrize(
    ("finding", "said"),
    [("warn(group.name, 'f')", "warn: nodes"), ("fail('m', 'f').about('z')", "'z', which is no host of nodes")],
)
def test_a_groups_finding_that_names_none_of_its_hosts_reaches_all(tmp_path, finding, said):
    source = f"@check('site.x', per='group')\ndef x(group):\n    yield {finding}"
    fleet = FakeFleet({"a": CPU, "b": CPU}, workspace(tmp_path, source))
    fleet.groups = {"nodes": ["a", "b"]}
    assert fleet.said("site.x").count(said) == 2


def test_the_view_is_frozen_plain_data_with_no_secret_and_the_manual_has_every_field(monkeypatch):
    monkeypatch.setenv("KEY", "marker-key")
    entries = {"fastchat_workers": [WORKER | {"env": {"TOKEN": "marker-env"}, "args": ["--x", "marker-flag"]}]}
    entries |= {"fastchat_controller": {}, "fastchat_api": {"api_key": {"env": "KEY"}}}
    fleet = FakeFleet({"h": entries}, driver=driver([0, 0]), models=sized())
    fleet.stop("h", "fastchat-api")
    fleet.findings(only="host.disk")
    host = Host(fleet.validation, fleet.validation.plan["h"], fleet.snapshots["h"])

    assert [(one.name, one.state, one.gpus, one.models) for one in host.services] == [
        ("fastchat-controller", "running", (), ()),
        ("fastchat-api", "stopped", (), ()),
        ("w", "running", (0,), ("org/model",)),
    ]
    assert [(gpu.index, gpu.pcie_lanes, gpu.services) for gpu in host.gpus] == [(0, 16, ("w",)), (1, 16, ())]
    for info in (host.driver, *host.gpus, *host.services):
        assert type(info).__name__ in validation.__all__
        assert "marker" not in json.dumps(vars(info))
        for name in vars(info):
            assert f"`{name}`" in MANUAL
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(info, name, None)


@pytest.mark.parametrize(
    ("measurement", "words"),
    [
        ("Measurement('x', float('nan'))", "not a finite number"),
        ("Measurement('x', '3')", "not a finite number"),
        ("Measurement('x', 3, labels={'host': 'a'})", "has the label 'host'"),
        ("Measurement('x', 3, labels={'a b': 'c'})", "has the label 'a b'"),
        ("('x', 3)", "made with Measurement()"),
    ],
)
def test_a_measurement_that_would_break_a_report_is_one_unknown(tmp_path, measurement, words):
    source = f"@check('site.x')\ndef x(host):\n    yield ok('m', measurements=[{measurement}])"
    assert words in FakeFleet({"h": CPU}, workspace(tmp_path, source)).only_fault("unknown", "h", "site.x")


def test_stored_findings_load_with_measurements_and_without():
    old = {"host": "h", "check": "gpu.compute", "status": "pass", "message": "GPU 0 computes", "fix": ""}
    new = ok("m", measurements=[Measurement("rate", 1.5, "TFLOP/s", {"gpu": "0"})])
    record = Acceptance.model_validate_json(json.dumps({"state": "checked", "findings": [old, new.to_json()]}))
    assert list(map(Finding.from_json, record.findings)) == [Finding(**old), new]
