"""The measuring code on CPU devices, with faults planted in torch's results. It needs torch, and no host."""

import json

import pytest

from tests.support import ROOT, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

SCRIPTS = ROOT / "src/gpufleet/agent/scripts"
# Each case is its tests, the function that goes wrong, from which of its calls to which, and how.
PLANTING = """
import itertools, json, sys, torch
class Plant(torch.overrides.TorchFunctionMode):
    def __init__(self, name, first, last, how):
        self.name, self.hit, self.how, self.calls = name, range(first, last), how, itertools.count()
    def __torch_function__(self, function, types, arguments=(), options=None):
        is_hit = function.__name__ == self.name and next(self.calls) in self.hit
        if is_hit and self.how == "lost":
            return arguments[0]
        if is_hit and self.how == "crash":
            raise RuntimeError("CUDA error: an illegal memory access was encountered\\nmore")
        result = function(*arguments, **options or {})
        if is_hit and self.how == "nan":
            result.view(-1)[5] = float("nan")
        elif is_hit and self.how == "bit":
            result.view(-1).view(torch.uint8)[8] ^= 1
        return result
found = {}
for case, (tests, *fault) in json.loads(sys.argv[1]).items():
    with Plant(*fault):
        found[case] = main(tests, ["cpu"] * (3 if "pairs" in tests else 1), ["fp32"], 0.001, 0.05, cpu_bytes=1 << 20)
print(json.dumps(found))
"""
ALL = 10**9
CASES = {
    "sound": (["speed", "bandwidth", "memtest", "pairs", "burn"], "", 0, 0, ""),
    "always NaN": (["speed"], "matmul", 0, ALL, "nan"),
    "always the same wrong bit": (["speed"], "matmul", 0, ALL, "bit"),
    "a wrong first product": (["burn"], "matmul", 0, 1, "bit"),
    "one bit, once, under load": (["burn"], "matmul", 4, 5, "bit"),
    "one NaN under load": (["burn"], "matmul", 3, 4, "nan"),
    "one bit of memory": (["memtest"], "copy_", 200, 201, "bit"),
    "a write that is lost": (["memtest"], "copy_", 300, 301, "lost"),
    "copies that are lost": (["bandwidth", "pairs"], "copy_", 1, ALL, "lost"),
    "a crash": (["speed", "memtest"], "matmul", 3, 4, "crash"),
}


@pytest.fixture(scope="module")
def python(store):
    store.give_stack()
    return next(store.prefix.glob("stacks/cu130-*/bin/python"))


@pytest.fixture(scope="module")
def found(python):
    source = (SCRIPTS / "load.py").read_text() + PLANTING
    return json.loads(run(python, "-Bc", source, json.dumps(CASES), env={"OMP_NUM_THREADS": "1"}).stdout)


def faults(result):
    parts = [*result["rates"].values(), *result["pairs"], result.get("memtest", {})]
    return [*filter(None, (part.get("fault") for part in parts)), *result["errors"].values()]


def test_sound_devices_have_every_rate_and_no_fault(found):
    sound = found["sound"]
    assert (faults(sound), sound["device"]) == ([], "cpu")
    assert [one["rate"] > 0 for one in [*sound["rates"].values(), *sound["pairs"]]] == [True] * (5 + 6)
    assert 0.85 < sound["memtest"]["tested"] / sound["memtest"]["total"] <= 0.9


@pytest.mark.parametrize(
    ("case", "count", "expected"),
    [
        ("always NaN", 1, "a product has NaN or infinity"),
        ("always the same wrong bit", 1, "1 of 16384 entries of an exact product are not the CPU's"),
        ("a wrong first product", 1, "repeated products are not the same bit for bit"),
        ("one bit, once, under load", 1, "1 of "),
        ("one NaN under load", 1, "1 of "),
        ("one bit of memory", 1, "1 words did not hold their pattern"),
        ("a write that is lost", 1, "2048 words did not hold their pattern"),
        ("copies that are lost", 3 + 6, "32768 of 32768 words arrived wrong"),
        ("a crash", 1, "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ],
)
def test_what_is_planted_is_found(found, case, count, expected):
    assert [expected in fault for fault in faults(found[case])] == [True] * count, faults(found[case])


WRONG_WHEN_LARGE = """
import json, torch.distributed
real = torch.distributed.all_reduce
def spoiled(values, *arguments):
    real(values, *arguments)
    if len(values) == FIRST_TIMED_BYTES // 4:
        values[7] = float("nan")
torch.distributed.all_reduce = spoiled
print(json.dumps(main(["cpu"] * 2, 100, most_bytes=FIRST_TIMED_BYTES, window=0.001)))
"""


def test_a_timed_all_reduce_tries_its_sums(python, tmp_path):
    source = (SCRIPTS / "all_reduce.py").read_text() + WRONG_WHEN_LARGE
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = json.loads(run(python, "-Bc", source, cwd=tmp_path, env=env).stdout)["ranks"]
    assert [rank["fault"] for rank in ranks] == ["1 sums of a large message are wrong"] * 2
