"""One rank of an all-reduce. It tells how far it got, even where torch hangs."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import Any

# Many full packets, so that a wrong MTU shows.
WORDS = 1 << 20


def _work(state: dict[str, Any], rank: int, size: int, url: str, device: str, seconds: float) -> None:
    try:
        import torch
        import torch.distributed as distributed

        values = torch.full((WORDS,), float(rank + 1), device=device)
        state["stage"] = "join"
        backend = "gloo" if device == "cpu" else "nccl"
        distributed.init_process_group(backend, url, timedelta(seconds=seconds), size, rank)
        state["stage"] = "reduce"
        distributed.all_reduce(values)
        wrong = int((values != size * (size + 1) // 2).sum())
        # Rank 0 keeps the store, and must not leave while another still needs it.
        distributed.all_reduce(values[:1])
        values[:1].cpu()
        state.update(stage="sum", fault=f"{wrong} of {WORDS} sums are wrong" if wrong else None)
    except Exception as error:
        state["fault"] = f"{type(error).__name__}: {error}".splitlines()[0][:300]


def main(rank: int, size: int, url: str, device: str, seconds: float) -> dict[str, Any]:
    state = {"stage": "start", "fault": f"no result within {seconds:.0f} s"}
    thread = threading.Thread(target=_work, args=(state, rank, size, url, device, seconds), daemon=True)
    thread.start()
    thread.join(seconds)
    return dict(state)
