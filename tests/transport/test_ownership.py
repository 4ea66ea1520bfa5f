"""Whose a prefix is, without hosts. tests/lab/test_records.py tries it with commands."""

from dataclasses import replace

import pytest

from gpufleet.plan.refusals import refusals
from gpufleet.snapshot.records import HostState
from gpufleet.transport.ownership import former_entries, judge
from tests.fakes import FakeFleet, fleet_of
from tests.support import run

SERVING = {"device": "cpu", "fastchat_controller": {}, "fastchat_api": {}}
FEWER = SERVING | {"fastchat_api": None}


def workspace(path, identity=None):
    (path / "inventory").mkdir(parents=True, exist_ok=True)
    (path / "inventory/gpu.py").touch()
    if identity:
        (path / "gpufleet-id").write_text(identity)
    return path


def visit(folder, owner=None, name="h", data=FEWER, source="inventory/gpu.py"):
    snapshot = FakeFleet({"h": SERVING}).snapshots["h"]
    snapshot.state = HostState(machine="m", owner=owner)
    judge(replace(fleet_of({name: data}, folder), sources=(source,)), {name: snapshot})
    return snapshot.state


@pytest.mark.parametrize("saved", ["# a note\n0123abcd\n", "\ufeff0123abcd\r\n", "ffffffff\r 0123abcd "])
def test_a_workspace_is_known_by_its_id_wherever_it_is(tmp_path, saved):
    owner = visit(workspace(tmp_path / "first", "0123abcd")).claim
    assert visit(tmp_path / "first", owner).claim is None
    assert visit(workspace(tmp_path / "clone", saved), owner, "renamed").claim.entry == "renamed"
    for other in (workspace(tmp_path / "second", "99999999"), workspace(tmp_path / "without")):
        assert "another workspace, as h" in visit(other, owner, data=SERVING).refusal[0]
    taken = visit(tmp_path / "second", owner, data=FEWER | {"take_over_prefix": True})
    assert (taken.refusal, taken.is_unclaimed, taken.claim.workspace) == (None, True, ["99999999"])


def test_one_without_an_id_is_known_by_its_repository_or_by_removing_nothing(tmp_path):
    first = workspace(tmp_path / "first")
    git = "git init -q . && git add . && git -c user.name=a -c user.email=a@localhost commit -qm a"
    run("sh", "-c", f"{git} && git clone -q . ../clone", cwd=first)
    owner = visit(first).claim
    assert visit(tmp_path / "clone", owner).refusal is None
    copy = workspace(tmp_path / "copy")
    assert (bool(visit(copy, owner).refusal), visit(copy, owner, data=SERVING).refusal) == (True, None)


def test_another_file_of_the_workspace_is_another_inventory_unless_it_was_renamed(tmp_path):
    owner = visit(workspace(tmp_path, "0123abcd")).claim
    assert "from inventory/gpu.py" in visit(tmp_path, owner, source="inventory/staging.py").refusal[0]
    (tmp_path / "inventory/gpu.py").unlink()
    assert visit(tmp_path, owner, source="inventory/staging.py").claim.inventories == ["inventory/staging.py"]


def test_two_entries_are_refused_only_for_one_machine_and_one_prefix(tmp_path):
    fake = FakeFleet({name: {"device": "cpu"} for name in "abcd"})
    for name, machine in zip("abcd", "mmmn", strict=True):
        fake.snapshots[name].state = HostState(machine=machine)
    fake.snapshots["c"].paths.prefix = "/opt/two"
    fleet = fleet_of(fake.hosts, tmp_path)
    judge(fleet, fake.snapshots)
    assert [bool(one.state.refusal) for one in fake.snapshots.values()] == [True, True, False, False]
    assert [problem.check for problem in refusals(fake.changes("a"))] == ["host.state"]
    fake.snapshots["d"].state.owner = fake.snapshots["c"].state.claim
    assert former_entries(fleet, {"d": fake.snapshots["d"]}) == {"c"}
