from types import SimpleNamespace

import pytest

from gpufleet.validation import counters
from tests.fakes import FakeFleet, driver, three_hosts, unmanaged
from tests.sysfs import Sysfs, gpu_address


@pytest.fixture
def fake():
    return FakeFleet(three_hosts())


class RecordedHost:
    """The recorded H100 host. Each look is a validation, some minutes after the last."""

    def __init__(self, folder, monkeypatch):
        self.workspace, self.sysfs = folder, Sysfs(folder / "sys", monkeypatch).h100_host()
        self.driver, self.now, self.snapshot = driver([0] * 8, name="NVIDIA H100 80GB HBM3"), 1e9, {}
        for gpu in self.driver.gpus:
            gpu.pci = f"0000{gpu_address(gpu.index).upper()}"
        monkeypatch.setattr(counters, "time", SimpleNamespace(time=lambda: self.now))

    def look(self, check, minutes=3, platform=(), **thresholds):
        self.now += 60 * minutes
        readings = self.sysfs.readings(**dict(platform)) | self.snapshot
        fleet = unmanaged({}, {"thresholds": thresholds}, driver=self.driver, **readings)
        fleet.rises = counters.note_counters(self.workspace, fleet.snapshots, [check])
        return [f"{one.status}: {one.message}" for one in fleet.findings(only=check)]

    def faults(self, check, **options):
        return [said for said in self.look(check, **options) if not said.startswith("pass")]


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    return RecordedHost(tmp_path, monkeypatch)
