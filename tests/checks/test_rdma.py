"""RDMA on the recorded H100 host. tests/lab/test_soft_roce.py has a real kernel's ports."""

import shutil

import pytest

from gpufleet.agent.probe import kernel, rdma
from gpufleet.validation.counters import FILE
from tests.sysfs import ACS_ON, BLUEFIELD, COUNTERS, RAILS, UP, switch_port

RDMA, GPUDIRECT = "network.rdma", "network.gpudirect"
POLLING = UP | {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}
DISABLED = POLLING | {"phys_state": "3: Disabled"}
NEVER_USED = dict.fromkeys(COUNTERS, 0)


@pytest.fixture
def mended(recorded):
    recorded.sysfs.port("mlx5_1", link_downed=0)
    return recorded


def test_only_the_port_that_flaps_fails_though_its_counter_cannot_rise(recorded):
    expected = ["fail: mlx5_1 flaps: link_downed is saturated at 255, so further ones do not show"]
    assert recorded.faults(RDMA) == recorded.faults(RDMA) == expected


def test_it_says_whether_it_could_see_a_rise(mended):
    up = f"pass: up: {', '.join(RAILS)}, mlx5_bond_0; "
    assert mended.look(RDMA, rdma_ports=8, rdma_gbps=400) == [up + "a rise of errors shows from the next validation"]
    assert mended.look(RDMA) == [up + "no error counter has risen"]


@pytest.mark.parametrize(
    ("counter", "value", "status"),
    [
        ("link_downed", 1, "fail"),
        ("local_link_integrity_errors", 1, "fail"),
        ("symbol_error", 500, "fail"),
        ("symbol_error", 3, None),
        ("port_rcv_errors", 30_014, "warn"),
        ("port_rcv_errors", 20, None),
        ("port_rcv_errors", 0, None),
    ],
)
def test_a_rise_shows_for_ten_minutes(mended, counter, value, status):
    mended.look(RDMA)
    mended.sysfs.port("mlx5_5", **{counter: value})
    for minutes in (3, 8):
        expected = f"{status}: mlx5_5: {counter} has risen by {value - COUNTERS[counter]} within {minutes} min"
        assert mended.faults(RDMA, minutes=3 if minutes == 3 else 5) == [expected] * bool(status)
    assert mended.faults(RDMA, minutes=6) == []


def test_neither_another_checks_validation_nor_a_day_hides_a_rise_and_a_reboot_starts_anew(mended):
    mended.look(RDMA)
    mended.sysfs.port("mlx5_5", link_downed=1)
    mended.look("host.pcie")
    assert mended.faults(RDMA, minutes=1440) == ["fail: mlx5_5: link_downed has risen by 1 within 24 h"]
    mended.sysfs.port("mlx5_5", link_downed=2)
    mended.snapshot["boot"] = "another"
    assert mended.faults(RDMA) == []


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "samples": {"network.rdma h": [3]}}'])
def test_damaged_samples_are_begun_anew_and_a_later_releases_are_left(mended, text):
    (path := mended.workspace / FILE).write_text(text)
    assert "from the next validation" in mended.look(RDMA)[0]
    assert "has risen" in mended.look(RDMA)[0]
    path.write_text(later := '{"format": 2}')
    assert (mended.faults(RDMA), path.read_text()) == ([], later)


def test_the_samples_do_not_grow(mended):
    sizes = [(mended.look(RDMA, minutes=1), (mended.workspace / FILE).stat().st_size)[1] for _ in range(26)]
    assert max(sizes[14:]) <= max(sizes[:14])


@pytest.mark.parametrize(
    ("files", "counters", "expected"),
    [
        (POLLING, {}, "fail: mlx5_5 is DOWN (Polling), and has been in use"),
        (
            DISABLED,
            NEVER_USED,
            "fail: mlx5_5 is DOWN (Disabled), though each GPU has one such adapter, and most are up",
        ),
        ({"state": "2: INIT"}, {}, "fail: mlx5_5 is INIT (LinkUp), and has been in use"),
        ({"rate": "200 Gb/sec (2X NDR)"}, {}, "fail: mlx5_5 runs at 200 Gb/s, and its siblings at 400"),
        ({}, {"link_downed": 40}, "warn: mlx5_5 has gone down 40 times, and its siblings 0"),
        ({}, {"symbol_error": 65535}, "fail: mlx5_5 has errors: symbol_error is saturated at 65535"),
    ],
)
def test_a_bad_port_is_named_alone(mended, files, counters, expected):
    mended.sysfs.port("mlx5_5", files, **counters)
    (said,) = mended.faults(RDMA)
    assert said.startswith(expected)


def test_an_adapter_that_vanishes_fails_and_the_order_keeps_it_in_view(mended):
    mended.look(RDMA)
    shutil.rmtree(mended.sysfs.root / "infiniband/mlx5_5")
    assert mended.faults(RDMA) == ["fail: mlx5_5 is gone, and was up at an earlier validation"]
    assert mended.faults(RDMA, minutes=60, rdma_ports=8) == [
        "fail: 7 RDMA ports are up for jobs, but the inventory expects 8"
    ]
    assert "expects 800 Gb/s, but mlx5_0 runs at 400" in mended.faults(RDMA, rdma_gbps=800)[0]


def test_unused_and_management_ports_are_no_fault(mended):
    sysfs = mended.sysfs
    sysfs.adapter("mlx5_2", port=DISABLED, counters=NEVER_USED | {"link_downed": 1})
    sysfs.adapter("mlx5_3", BLUEFIELD, POLLING, counters=NEVER_USED)
    sysfs.adapter("mlx5_10", port=POLLING)
    sysfs.write("infiniband/mlx5_10", {"device/physfn": ""})
    sysfs.port("mlx5_bond_0", {"gid_attrs/ndevs/0": "bond0"}, link_downed=255)
    sysfs.write("net/bond0.7", {"lower_bond0": ""})
    sysfs.default_route("rail0", 1000)
    sysfs.default_route("bond0.7", 100)
    (said,) = mended.look(RDMA)
    assert said.endswith(
        "mlx5_10 is a virtual function; mlx5_bond_0 is for management; mlx5_2 is unused; mlx5_3 is unused"
    )


def test_a_container_is_judged_only_by_the_adapters_that_it_was_given(recorded, monkeypatch):
    monkeypatch.setattr(kernel, "in_container", lambda: True)
    monkeypatch.setattr(rdma, "DEVICES", recorded.sysfs.root / "dev")
    recorded.sysfs.write("infiniband/mlx5_1/device", {"infiniband_verbs/uverbs1/dev": "231:193"})
    assert "skip: no RDMA port is up for jobs; mlx5_0 is not given to this container" in recorded.look(RDMA)[0]
    recorded.sysfs.write("dev", {"uverbs1": ""})
    assert recorded.look(RDMA)[0].startswith("fail: mlx5_1 flaps")


def test_the_second_port_of_each_card_may_be_unplugged(mended):
    for number, name in enumerate(RAILS):
        first = (mended.sysfs.root / "infiniband" / name / "device").resolve()
        mended.sysfs.device(*first.parts[-4:-1], address := first.name[:-1] + "1")
        mended.sysfs.adapter(f"mlx5_2{number}", port=POLLING, address=address, counters=NEVER_USED)
    assert mended.faults(RDMA) == []


def test_acs_counts_only_between_a_gpu_and_an_adapter(mended):
    assert mended.look(GPUDIRECT) == ["pass: adapters reach the GPUs by nvidia-peermem; ACS is off on their switches"]
    mended.sysfs.acs("0000:15:01.0", ACS_ON)
    mended.sysfs.acs(switch_port(2), ACS_ON)
    assert mended.look(GPUDIRECT) == [
        "warn: ACS is on at 0000:4a:01.0, which sends traffic between peers through the CPU"
    ]
    assert mended.faults(GPUDIRECT, platform={"virtual": True}) == []


def test_without_root_acs_is_not_tested(mended):
    mended.sysfs.root.joinpath("pci", switch_port(0), "config").write_bytes(bytes(260))
    assert mended.look(GPUDIRECT) == ["skip: only root may read whether ACS is on"]


def test_peermem_matters_only_with_rdma(mended):
    assert "warn: nvidia-peermem is not loaded" in mended.look(GPUDIRECT, platform={"peer_memory": None})[0]
    shutil.rmtree(mended.sysfs.root / "infiniband")
    assert mended.look(GPUDIRECT, platform={"peer_memory": None})[0].startswith("skip")
    assert mended.look(RDMA) == ["skip: the host has no RDMA port"]
