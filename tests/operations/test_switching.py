"""`switch_release` under pyinfra's real runner and in each of its modes, over hosts that record what they are asked.

The scenarios run in one process of their own, which pyinfra patches.
"""

import json
import sys

import pytest

from tests.support import ROOT, run

ALL = ["ctl", "a", "b"]


@pytest.fixture(scope="module")
def seen():
    return json.loads(run(sys.executable, "-m", "tests.operations.scenarios", cwd=ROOT).stdout)


@pytest.mark.parametrize(
    ("scenario", "switched", "failed"),
    [
        ("plain", ALL, []),
        ("a timeout in the inventory", ALL, []),
        ("two stages", ["ctl", "b", "a"], []),
        ("twice", ALL, []),
        ("within another operation", ALL, []),
        ("serial, and the controller last", ALL, []),
        ("serial, and the controller last and unchanged", ["a", "b"], []),
        ("serial, and the controller last and not chosen", ["a", "b"], []),
        ("serial, and a switch that was put off fails", ["ctl", "a"], ["a", "b"]),
        ("serial, and an operation after the switch undoes it", ["a", "b"], []),
        ("serial, and a switch that was put off fails, ignoring errors", ["ctl", "a"], []),
        ("no wait, and the controller fails earlier", ["a", "b"], ["ctl"]),
    ],
)
def test_who_is_switched_and_who_fails(seen, scenario, switched, failed):
    assert (seen[scenario]["switched"], seen[scenario]["failed"]) == (switched, failed)


def test_no_host_counts_as_switched_after_a_crash_of_the_rollout(seen):
    assert (seen["a crash"]["switched"], seen["a crash"]["changed"]) == (["ctl", "a"], [])


def test_hosts_are_examined_once_and_again_only_after_another_change(seen):
    assert seen["plain"]["examined"] == seen["retries and an environment"]["examined"] == [ALL]
    assert seen["another operation changes a and b"]["examined"] == [ALL, ["a", "b"]]


def test_a_hosts_own_arguments_reach_no_other(seen):
    assert seen["retries and an environment"]["environments"] == {name: {"WHO": name} for name in ALL}
    assert (seen["a password"]["status"], seen["a password"]["examined"]) == (2, [])
