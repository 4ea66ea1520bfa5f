"""Times devices and tries their results. Any torch device will do, so the tests use the CPU.

Inputs are seeded. Results are compared bit by bit, since NaN equals nothing and differs from nothing by more than a
tolerance.
"""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress
from itertools import permutations
from statistics import median
from typing import Any, Callable, Iterator

PR_SET_PDEATHSIG = 1
WINDOWS = 5
MOST_SIDE, EXACT_SIDE = 8192, 2048
MOST_COPIED, MOST_BLOCK = 512 << 20, 256 << 20
DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
}
# Each word is its own index times the first number, plus the second. So both values of each bit are tried, and a
# faulty address line shows.
SCRAMBLE = 0x2545F4914F6CDD1D
PATTERNS = (
    *((0, 0), (0, -1), (0, 0x5555555555555555), (0, ~0x5555555555555555)),
    *((1, 0), (-1, -1), (SCRAMBLE, 0), (-SCRAMBLE, -1)),
)


class Bench:
    """Sizes follow the memory that is free. `cpu_bytes` is what a CPU device may take."""

    def __init__(self, devices: list[str], window: float, cpu_bytes: int) -> None:
        import torch

        self.torch, self.devices, self.device, self.window = torch, devices, devices[0], window
        self.is_cuda = self.device != "cpu"
        self.cpu_bytes = cpu_bytes
        self.free = self.memory()[0]
        self.side = min(MOST_SIDE, 1 << ((self.free // 64).bit_length() - 1) // 2)

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of the fullest device."""
        spaces: list[tuple[int, int]] = [self.torch.cuda.mem_get_info(one) for one in self.devices if self.is_cuda]
        return min(spaces, default=(self.cpu_bytes, self.cpu_bytes))

    def wait(self) -> None:
        for device in self.devices if self.is_cuda else ():
            self.torch.cuda.synchronize(device)

    def seeded(self, seed: int) -> Any:
        return self.torch.Generator().manual_seed(seed)

    def words(self, count: int) -> Any:
        return self.torch.randint(1, 1 << 30, (count,), dtype=self.torch.int32, generator=self.seeded(count))

    def seconds_of(self, work: Callable[[], object], count: int) -> float:
        self.wait()
        began = time.perf_counter()
        for _ in range(count):
            work()
        self.wait()
        return (time.perf_counter() - began) / count

    def windows(self, work: Callable[[], object]) -> Iterator[float]:
        """Yield the seconds of one call, as each window of time had it."""
        work()
        count = max(1, round(self.window / self.seconds_of(work, 2)))
        while True:
            yield self.seconds_of(work, count)

    def timed(self, work: Callable[[], object], amount: float, fault: Callable[[], str | None]) -> dict[str, Any]:
        """`fault` looks at the result between the windows, where it costs no rate."""
        taken = [(seconds, fault()) for _, seconds in zip(range(WINDOWS), self.windows(work))]
        first = next((found for _, found in taken if found), None)
        return {"rate": amount / median(seconds for seconds, _ in taken), "fault": first}


class Products:
    """Two products in turn, so that a result which was never written cannot pass by what the last one left."""

    def __init__(self, bench: Bench, dtype: str) -> None:
        torch = bench.torch
        self.bench, self.dtype, self.made = bench, dtype, 0
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        side = bench.side // 2 if dtype == "fp64" else bench.side  # most GPUs have a 64th of the units for it
        self.teraflops = 2 * side**3 / 1e12
        left, right = torch.randn(2, side, side, generator=bench.seeded(0))
        self.inputs = [self._placed(left), self._placed(right)]
        self.first = [self.next(), self.next()]

    def _placed(self, matrix: Any) -> Any:
        return matrix.to(self.bench.device).to(getattr(self.bench.torch, DTYPES[self.dtype]))

    def _product(self, left: Any, right: Any) -> Any:
        """Of one matrix with the other's transpose, as a linear layer has it and as FP8 demands."""
        torch = self.bench.torch
        if self.dtype != "fp8":
            return torch.matmul(left, right.t())
        if not self.made:
            self.one = torch.ones((), device=self.bench.device)
        result = torch._scaled_mm(left, right.t(), scale_a=self.one, scale_b=self.one, out_dtype=torch.bfloat16)
        return result[0] if isinstance(result, tuple) else result  # before torch 2.5, with its largest value

    def next(self) -> Any:
        self.last = self._product(self.inputs[self.made % 2], self.inputs[1 - self.made % 2])
        self.made += 1
        return self.last

    def differs(self) -> Any:
        """Whether the last product is not the first of its inputs. It stays on the device, which need not wait."""
        words = self.bench.torch.int32
        return (self.last.view(words) != self.first[(self.made - 1) % 2].view(words)).any()

    def repeat_fault(self) -> str | None:
        return "a repeated product is not the same bit for bit" if self.differs() else None

    def exact_fault(self) -> str | None:
        """Sums of -1, 0 and 1 stay below 256 here, so every dtype holds them exactly, in any order."""
        torch, side = self.bench.torch, min(self.bench.side, EXACT_SIDE)
        if not all(bool(torch.isfinite(one).all()) for one in self.first):
            return "a product has NaN or infinity"
        left, right = torch.randint(-1, 2, (2, side, side), generator=self.bench.seeded(1)).float()
        found = self._product(self._placed(left), self._placed(right)).cpu().float()
        wrong = int((found != torch.mm(left, right.t())).sum())
        return f"{wrong} of {side * side} entries of an exact product are not the CPU's" if wrong else None


def _speed(bench: Bench, found: dict[str, Any], dtypes: list[str], seconds: float) -> None:
    for dtype in dtypes:
        try:
            products = Products(bench, dtype)
        except (AttributeError, TypeError, RuntimeError) as error:
            if dtype != "fp8":  # which only later releases of torch multiply
                raise
            found["unsupported"][f"matmul_{dtype}"] = _told(error)
            continue
        timed = bench.timed(products.next, products.teraflops, products.repeat_fault)
        found["rates"][f"matmul_{dtype}"] = {**timed, "fault": products.exact_fault() or timed["fault"]}
        del products


def _copy(bench: Bench, source: Any, target: Any, sent: Any, crossings: int = 1) -> dict[str, Any]:
    def fault() -> str | None:
        wrong = int(bench.torch.count_nonzero(target.cpu() != sent))
        target.zero_()
        return f"{wrong} of {len(sent)} words arrived wrong" if wrong else None

    source.copy_(sent)
    target.zero_()
    return bench.timed(lambda: target.copy_(source, non_blocking=True), crossings * 4 * len(sent) / 1e9, fault)


def _bandwidth(bench: Bench, found: dict[str, Any], dtypes: list[str], seconds: float) -> None:
    torch, sent = bench.torch, bench.words(min(MOST_COPIED, bench.free // 8) // 4)
    one, other = (torch.empty_like(sent, device=bench.device) for _ in range(2))
    pinned = torch.empty(len(sent), dtype=sent.dtype, pin_memory=bench.is_cuda)
    found["rates"]["memory_copy"] = _copy(bench, one, other, sent, crossings=2)  # read, and written
    found["rates"]["host_to_device"] = _copy(bench, pinned, one, sent)
    found["rates"]["device_to_host"] = _copy(bench, other, pinned, sent)


def _pairs(bench: Bench, found: dict[str, Any], dtypes: list[str], seconds: float) -> None:
    torch, devices = bench.torch, bench.devices
    bench.window /= 3  # eight GPUs have 56 pairs
    words = bench.words(min(MOST_COPIED // 2, bench.free // 8) // 4)
    buffers = [torch.empty_like(words, device=device) for device in devices]
    for seed, (source, target) in enumerate(permutations(range(len(devices)), 2)):
        is_direct = not bench.is_cuda or torch.cuda.can_device_access_peer(source, target)
        timed = _copy(bench, buffers[source], buffers[target], words + seed)
        found["pairs"].append({**timed, "source": source, "target": target, "direct": is_direct})


def _memtest(bench: Bench, found: dict[str, Any], dtypes: list[str], seconds: float) -> None:
    """Each pattern is written to all blocks before any is read, so no cache can answer for the memory."""
    torch, blocks, (free, total) = bench.torch, [], bench.memory()
    count = min(MOST_BLOCK, free // 64) // 8
    index = torch.arange(count, device=bench.device)
    # Such a GPU has no memory but the host's.
    is_shared = bench.is_cuda and getattr(torch.cuda.get_device_properties(0), "is_integrated", False)
    for _ in range(int(free * (0.5 if is_shared else 0.9)) // (8 * count)):
        blocks.append(torch.empty_like(index))
    wrong, first = 0, ""
    for factor, constant in PATTERNS:
        for number, block in enumerate(blocks):
            block.copy_((index + number * count).mul_(factor).add_(constant))
        for number, block in enumerate(blocks):
            errors = int(torch.count_nonzero(block != (index + number * count).mul_(factor).add_(constant)))
            first = first or f"{number * count * 8 >> 20} MiB" * bool(errors)
            wrong += errors
    fault = f"{wrong} words did not hold their pattern, the first near {first} of those tried" if wrong else None
    found["memtest"] = {"tested": len(blocks) * count * 8, "total": total, "fault": fault}


def _burn(bench: Bench, found: dict[str, Any], dtypes: list[str], seconds: float) -> None:
    products, taken = Products(bench, dtypes[0]), []
    wrong = bench.torch.zeros((), dtype=bench.torch.int64, device=bench.device)

    def work() -> None:
        products.next()
        wrong.add_(products.differs())

    ends = time.monotonic() + seconds
    for one in bench.windows(work):
        taken.append(one)
        if time.monotonic() >= ends:
            break
    changed = f"{int(wrong)} of {products.made} repeated products are not the same bit for bit" if wrong else None
    # Of the second half, when it is hot.
    rate = products.teraflops / median(taken[len(taken) // 2 :])
    found["rates"]["matmul_sustained"] = {"rate": rate, "fault": products.exact_fault() or changed}


TESTS = {"speed": _speed, "bandwidth": _bandwidth, "memtest": _memtest, "pairs": _pairs, "burn": _burn}


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def main(
    tests: list[str],
    devices: list[str],
    dtypes: list[str],
    window: float,
    seconds: float = 0,
    cpus: list[int] | None = None,
    cpu_bytes: int = 16 << 20,
) -> dict[str, Any]:
    """`cpus` are those beside the device, in whose memory its pinned buffers then lie."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    found: dict[str, Any] = {"rates": {}, "pairs": [], "unsupported": {}, "errors": {}, "is_bound": False}
    with suppress(OSError):
        os.sched_setaffinity(0, cpus or [])
        found["is_bound"] = True
    bench = Bench(devices, window, cpu_bytes)
    found["device"] = bench.torch.empty(0, device=bench.device).device.type
    for test in tests:
        try:
            TESTS[test](bench, found, dtypes, seconds)
            bench.torch.cuda.empty_cache()
        except Exception as error:  # after a CUDA error, every later call fails too
            found["errors"][test] = _told(error)
            break
    return found
