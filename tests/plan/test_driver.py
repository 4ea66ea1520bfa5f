import pytest

from gpufleet.plan.driver import plan_driver
from gpufleet.snapshot.hardware import Driver, GpuProcess
from gpufleet.snapshot.system import System
from tests.fakes import bare, driver, fleet_of

K80, P100, V100, T4, H100, RTX4090, B200, RTX5090 = 0x102D, 0x15F8, 0x1DB5, 0x1EB8, 0x2330, 0x2684, 0x2901, 0x2B85
GT710, P400 = 0x128B, 0x1CB3
DEBIAN_12, DEBIAN_13 = ({"names": ["debian"], "version": version} for version in ("12", "13"))
OWN = {"driver_source": "distribution"}
NO_MANAGER = {"running": False, "version": None}
HGX_B200 = {"nvidia": {"fabric_manager": NO_MANAGER, "switches": "infiniband"}}
UBUNTU = {"names": ["ubuntu", "debian"], "version": "24.04", "kernel": "6.8.0-31-generic", "devices": [H100]}


def planned(data=(), snapshot=(), **system):
    fleet = fleet_of({"h": dict(data)})
    host = fleet.hosts["h"]
    return plan_driver(host, fleet.locks, bare(boot="now", **dict(snapshot)), System(**UBUNTU | system))


@pytest.mark.parametrize(
    ("devices", "modules"),
    [
        *(([device], "open") for device in (T4, H100, RTX4090, B200, RTX5090)),
        *((devices, "proprietary") for devices in ([P100], [V100], [V100, H100])),
    ],
)
def test_modules_follow_the_gpus(devices, modules):
    plan = planned(devices=devices)
    assert (plan.action, plan.wanted["branch"], plan.wanted["modules"], plan.problems) == ("install", 580, modules, [])


@pytest.mark.parametrize(
    ("names", "version", "expected"),
    [
        (["ubuntu", "debian"], "22.04", "ubuntu2204"),
        (["debian"], "12", "debian12"),
        (["rocky", "rhel", "centos"], "9.4", "rhel9"),
        (["rhel", "fedora"], "10.0", "rhel10"),
    ],
)
def test_the_repository_follows_the_distribution(names, version, expected):
    assert planned(names=names, version=version).wanted["repository"].endswith(f"/{expected}/x86_64")


@pytest.mark.parametrize(
    ("data", "snapshot", "system", "action"),
    [
        ({}, {"driver": driver(version="535.54.03")}, {}, "nothing"),
        ({"device": "cpu"}, {}, {}, "nothing"),
        ({"device": "auto"}, {}, {"devices": []}, "nothing"),
        ({"fastchat_controller": {}}, {}, {"devices": []}, "nothing"),
        ({"device": "auto"}, {}, {}, "install"),
        ({"stack": "cu130"}, {"driver": driver(version="535.54.03")}, {}, "install"),
        ({"driver_branch": 580}, {"driver": driver(version="535.54.03")}, {}, "install"),
        ({}, {"driver": driver()}, {"record": {"state": "installing", "boot": "before"}}, "install"),
        ({}, {"driver": driver(version="570.86")}, {"record": {"state": "installing", "boot": "now"}}, "install"),
        ({}, {"driver": driver(version="570.86")}, {"record": {"state": "installing", "boot": "before"}}, "nothing"),
        ({}, {"driver": driver()}, {"record": {"state": "installing", "boot": "now"}, "runfile": True}, "nothing"),
        ({}, {"driver": driver()}, {"record": {"state": "installed", "boot": "before"}}, "nothing"),
        ({}, {}, {"record": {"state": "installed", "boot": "now"}}, "reboot"),
        ({}, {"driver": Driver(error="mismatch", fault="mismatch")}, {}, "reboot"),
        (
            {},
            {"driver": driver(), "nvidia": {"fabric_manager": {"running": False, "version": None}}},
            {},
            "fabric manager",
        ),
    ],
)
def test_what_it_needs(data, snapshot, system, action):
    plan = planned(data, snapshot, **system)
    assert (plan.action, plan.problems) == (action, [])


MISMATCH = Driver(error="Driver/library version mismatch", fault="mismatch")
BUSY = driver(version="535.54.03", processes=[GpuProcess(pid=41, name="train", user="ada", mib=9000)])


@pytest.mark.parametrize(
    ("data", "snapshot", "system", "expected"),
    [
        ({}, {}, {"devices": []}, "no NVIDIA GPU"),
        ({}, {}, {"devices": [K80]}, "before Maxwell"),
        ({}, {}, {"devices": [V100, B200]}, "no module runs both"),
        ({"driver_branch": 590}, {}, {"devices": [V100]}, "dropped its GPUs"),
        ({"driver_modules": "open"}, {}, {"devices": [V100]}, "before Turing"),
        ({"driver_modules": "proprietary"}, {}, {"devices": [B200]}, "no proprietary modules"),
        ({"driver_branch": 570, "stack": "cu130"}, {}, {}, "its stack needs driver 580"),
        ({}, {}, {"unenrolled_key": "/key"}, "Secure Boot"),
        ({}, {}, {"runfile": True}, ".run file"),
        ({}, {}, {"names": ["arch"], "version": ""}, "no driver on arch"),
        ({}, {"root": False}, {}, "needs root"),
        ({}, {"systemd": False}, {}, "container"),
        ({}, {"driver": Driver(error="no answer", fault="silent")}, {}, "could not be read"),
        ({"stack": "cu130"}, {"driver": BUSY}, {}, "in use by train (pid 41 of ada)"),
        ({}, {"driver": MISMATCH}, {"users": [{"pid": 7, "name": "python"}]}, "in use by python"),
        ({}, {}, DEBIAN_13 | {"devices": [V100]}, "debian13 has no branch that still runs its GPUs"),
        ({"driver_branch": 580}, {}, DEBIAN_13, "begins at branch 590"),
        (OWN, {}, {"names": ["rocky", "rhel"], "version": "9.4"}, "only Debian and Ubuntu"),
        (OWN, {}, DEBIAN_12 | {"unenrolled_key": "/key"}, "Secure Boot"),
        (OWN, {"nvidia": {"fabric_manager": NO_MANAGER}}, DEBIAN_12, "Fabric Manager, which Debian does not have"),
        (OWN | {"driver_branch": 535}, {}, {"devices": [RTX5090]}, "need branch 570"),
        (OWN | {"driver_branch": 535, "stack": "cu130"}, {}, {}, "its stack needs driver 580"),
    ],
)
def test_what_forbids_it(data, snapshot, system, expected):
    (problem,) = planned(data, snapshot, **system).problems
    assert expected in problem.message


@pytest.mark.parametrize(
    ("data", "system", "expected"),
    [
        ({}, DEBIAN_13, (590, 525, 999, "open")),
        ({"driver_branch": 590}, {}, (590, 590, 590, "open")),
        (OWN, DEBIAN_12, (580, 525, 619, "proprietary")),
        (OWN, DEBIAN_13 | {"devices": [V100]}, (580, 525, 580, "proprietary")),
        (OWN, DEBIAN_13 | {"devices": [RTX5090]}, (580, 570, 999, "open")),
        (OWN | {"stack": "cu130"}, {"unenrolled_key": "/key"}, (580, 580, 999, "open")),
        (OWN | {"driver_branch": 535}, {}, (535, 535, 535, "proprietary")),
    ],
)
def test_the_branches_that_will_do(data, system, expected):
    plan = planned(data, **system)
    assert (tuple(plan.wanted[key] for key in ("branch", "least", "most", "modules")), plan.problems) == (expected, [])


@pytest.mark.parametrize(
    ("data", "devices", "modules", "left_out"),
    [
        ({}, [RTX4090, GT710], "open", "10de:128b"),
        ({}, [P400, RTX5090], "open", "10de:1cb3"),
        ({"driver_branch": 590}, [H100, P400], "open", "10de:1cb3"),
        ({}, [H100, P400], "proprietary", None),
    ],
)
def test_an_old_display_gpu_holds_nothing_back(data, devices, modules, left_out):
    plan = planned(data, devices=devices, displays=[GT710, P400, RTX4090, RTX5090])
    assert (plan.action, plan.wanted["modules"], plan.problems) == ("install", modules, [])
    assert f"old GPU {left_out} without" in plan.summary if left_out else "old GPU" not in plan.summary


@pytest.mark.parametrize(("snapshot", "action"), [({}, "install"), ({"driver": driver()}, "fabric manager")])
def test_switches_over_infiniband_need_more_than_fabric_manager(snapshot, action):
    plan = planned(snapshot=HGX_B200 | snapshot, devices=[B200] * 8)
    assert (plan.action, plan.wanted["switches"], plan.problems) == (action, "infiniband", [])
    assert "nvlsm, infiniband-diags and the module ib_umad" in plan.summary


def test_a_login_screen_does_not_keep_it_from_a_reboot():
    users = [{"pid": 7, "name": "Xorg", "user": "root"}, {"pid": 8, "name": "gjs", "user": "gdm"}]
    plan = planned(snapshot={"driver": MISMATCH}, users=users)
    assert (plan.action, plan.problems) == ("reboot", [])


def test_a_clashing_apt_source_is_fixed_while_the_gpus_work():
    plan = planned(snapshot={"driver": BUSY}, stale_source=True)
    assert (plan.action, plan.problems) == ("fix source", [])


NOT_LOADED = Driver(error="Driver Not Loaded", fault="no module")
OURS = {"record": {"state": "installed", "boot": "before"}}


def unloaded(complaint="", version="580.95.05", **snapshot):
    module = {"installed": True, "version": version, "complaint": complaint}
    return {"driver": NOT_LOADED, "kernel_module": module} | snapshot


@pytest.mark.parametrize(
    ("snapshot", "system", "action"),
    [
        (
            {"driver": Driver(error="Unknown Error", fault="failed"), "nvidia": {"module_version": "595.71.05"}},
            {},
            None,
        ),
        ({"driver": NOT_LOADED, "nvidia": {"module_version": "595.71.05"}}, {}, None),
        ({"driver": Driver(version="580.95.05")}, {}, None),
        (unloaded("No NVIDIA GPU found."), {}, None),
        (unloaded(), OURS, None),
        (unloaded("is not supported by the NVIDIA 535.261.03 driver release", "535.261.03"), OURS, None),
        (unloaded("is not supported by the NVIDIA 535.261.03 driver release", "535.261.03"), {}, "install"),
        (unloaded("is not supported by open nvidia.ko"), {"devices": [V100]}, "install"),
        (unloaded(version="418.226.00"), {}, "install"),
        ({"driver": NOT_LOADED}, OURS, "install"),
        (unloaded(), {}, "reboot"),
        (unloaded("The NVIDIA probe routine was not called", nvidia={"nouveau": True}), {}, "reboot"),
    ],
)
def test_a_driver_that_shows_no_gpu_is_installed_again_only_where_that_helps(snapshot, system, action):
    plan = planned(snapshot=snapshot, **system)
    assert (plan.action, bool(plan.problems)) == (action or "nothing", action is None)
