"""A short burn-in of the GPUs that nobody uses."""

import json

import pytest

from gpufleet.validation.load.outcome import TESTS
from tests.gpu.machine import line


@pytest.mark.seconds(240)
def test_a_burn_in_finds_no_fault(machine, note, pytestconfig):
    machine.torch()
    on_cpus = pytestconfig.getoption("--on-cpus")
    # CPUs that other tests share have no steady rate.
    thresholds = dict.fromkeys(("slow_warn_share", "slow_fail_share"), 1) if on_cpus else {}
    host = machine.environment | {"thresholds": thresholds, "ignore_checks": ["stack.packages"]}
    options = ("--minutes", 0.01 if on_cpus else 0.25, "--only", ",".join(TESTS))
    found = machine.validate(*options, task="burn-in", **host)
    (machine.output / "burn-in.json").write_text(json.dumps(found, indent=1))
    for finding in found:
        note("burn-in", line(finding))
    if all("it is in use by" in one["message"] or "MIG" in one["message"] for one in found):
        pytest.skip("no GPU is idle and whole")
    assert [line(one) for one in found if one["status"] == "fail"] == []
    assert {one["check"] for one in found if one["status"] == "pass"} == set(TESTS)
