"""Computes on a device, and copies between devices. Any torch device will do, so the tests use the CPU."""

from __future__ import annotations

from itertools import permutations
from typing import Any

SIDE = 1024
# float32 is within 2e-4 at this size, and TF32 within 0.05. The entries themselves are near 32.
TOLERANCE = 0.2
# Small and large copies take different paths through the driver.
COPIED_WORDS = (256, 16 << 20)


def _product(torch: Any, device: str) -> str | None:
    left, right = torch.randn(2, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    found = (left.to(device) @ right.to(device)).cpu().double()
    wrong = int((~((found - left.double() @ right.double()).abs() <= TOLERANCE)).sum())
    return f"{wrong} of {SIDE * SIDE} entries of a matrix product are wrong" if wrong else None


def _copy(torch: Any, source: str, target: str, seed: int) -> str | None:
    for count in COPIED_WORDS:
        # New values for each pair, so that what an earlier copy left in the memory cannot pass for this one.
        sent = torch.randint(1, 2**31 - 1, (count,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
        received = torch.zeros(count, dtype=torch.int32, device=target)
        received.copy_(sent.to(source))
        wrong = int((received.cpu() != sent).sum())
        if wrong:
            return f"{wrong} of {count} words arrived wrong"
    return None


def main(test: str, devices: list[str]) -> dict[str, object]:
    """Each fault names its devices by their positions."""
    import torch

    faults = []
    for seed, places in enumerate(permutations(range(len(devices)), 1 if test == "product" else 2)):
        first, last = devices[places[0]], devices[places[-1]]
        try:
            fault = _product(torch, first) if test == "product" else _copy(torch, first, last, seed)
        except Exception as error:  # after a CUDA error, every later call fails too
            faults.append({"places": places, "fault": f"{type(error).__name__}: {error}".splitlines()[0]})
            break
        if fault:
            faults.append({"places": places, "fault": fault})
    return {"faults": faults}
