"""Burn-ins on paper. Their figures are made up, near published ones, and are no measurement."""

from itertools import permutations

from gpufleet.agent.burn_in.stages import FIRST_WITH
from gpufleet.validation.load.outcome import TESTS, HostLoad
from gpufleet.validation.load.rates import judge
from tests.fakes import FakeFleet, driver, tooling

H100 = {"name": "NVIDIA H100 80GB HBM3", "total_mib": 81559, "capability": (9, 0), "power_limits": (700, 700)}
H100 |= {"on_nvswitch": True, "nvlinks": [True] * 18, "ecc_errors": 0, "vbios": "96.00.A5.00.01"}
RATES = dict(zip((f"matmul_{dtype}" for dtype in FIRST_WITH), (60, 50, 370, 700, 730, 1400), strict=True))
RATES |= {"memory_copy": 2900, "host_to_device": 52, "device_to_host": 52}
COUNTERS = {"uncorrected ECC errors": 0, "corrected ECC errors": 0, "remapped rows": 0, "PCIe replays": 9}
MACHINE = {
    "system": {"Model": "On paper: every figure here is made up", "Serial number": "S123"},
    "parts": {"Disks": []},
    "gpus": {},
    "gbps": {},
    "nvlinked": {},
}


def timed(rate):
    return {"rate": rate, "fault": None}


def burn_of(gpus):
    uuids, whole = [gpu.uuid for gpu in gpus], {"tested": 89, "total": 100, "fault": None}
    run, rank = {"device": "cuda", "is_bound": True}, {"stage": "sum", "fault": None, "stuck": False, "rate": 450}
    sample = {"watts": 629, "mhz": 1980, "slowdowns": 4}
    sensors = {
        uuid: {
            "samples": [sample | {"seconds": 30 * n, "celsius": min(59, 41 + 3 * n) + index} for n in range(21)],
            "slowdowns": {"together": 4},
            "generation": (5, 5),
            "lanes": 16,
            "before": COUNTERS,
            "after": COUNTERS,
        }
        for index, uuid in enumerate(uuids)
    }
    pairs = [timed(370) | {"source": a, "target": b, "direct": True} for a, b in permutations(range(len(gpus)), 2)]
    return {
        "tests": list(TESTS.values()),
        "taken": {},
        "uuids": uuids,
        "paired": uuids,
        "stopped": None,
        "alone": {uuid: run | {"rates": {k: timed(v) for k, v in RATES.items()}, "memtest": whole} for uuid in uuids},
        "pairs": {"pairs": pairs},
        "reductions": [{"uuids": uuids, "ranks": [rank] * len(uuids)}] * (len(uuids) > 1),
        "together": {uuid: run | {"rates": {"matmul_sustained": timed(650)}} for uuid in uuids},
        "sensors": sensors,
    }


class Burned(FakeFleet):
    """Hosts whose burn-in went well. A test then spoils `loads`, `accepted` or the snapshots."""

    def __init__(self, names="a", count=8, gpu=H100, **snapshot):
        hosts = {name: {"managed": False, "python": "/env/bin/python"} for name in names}
        super().__init__(hosts, environment={"python": "3.12.1", **tooling(architectures=((8, 0), (9, 0)))}, **snapshot)
        self.loads, self.accepted = {}, {}
        for name, own in self.snapshots.items():
            own.driver = driver([0] * count, **gpu)
            lone = {"reason": "it is alone", "is_expected": True}
            self.loads[name] = HostLoad(minutes=10, machine=MACHINE, gpus=burn_of(own.driver.gpus), no_pairs=lone)

    def gpu(self, index, name="a"):
        return self.snapshots[name].driver.gpus[index]

    def part(self, part, index, name="a"):
        return self.loads[name].gpus[part][self.gpu(index, name).uuid]

    def slow(self, rate, share, *indexes, name="a"):
        for index in indexes:
            self.part("together" if rate == "matmul_sustained" else "alone", index, name)["rates"][rate]["rate"] *= (
                share
            )

    def findings(self, **options):
        self.load = judge(10, self.loads, self.plan(), self.accepted)
        return super().findings(limit=list(self.loads), **options)

    def accept(self, name="a"):
        self.findings(only="gpu.speed")
        self.accepted[name] = [one.rate.model_copy() for one in self.load.comparisons[name]]

    def faults(self, only="gpu.speed,gpu.bandwidth,gpu.memtest,gpu.burn,network.bandwidth"):
        found = (one for one in self.findings(only=only) if one.status not in ("pass", "skip"))
        return [f"{one.host} {one.status} {one.check}: {one.message}" for one in found]
