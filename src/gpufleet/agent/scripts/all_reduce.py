"""This host's ranks of an all-reduce: how far each got, even where torch hangs or crashes, and how fast."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import re
import signal
import time
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median
from typing import Any

# Many full packets, so that a wrong MTU shows.
WORDS = 1 << 20
FIRST_TIMED_BYTES, MOST_CPU_BYTES, WINDOWS = 1 << 20, 16 << 20, 5
PR_SET_PDEATHSIG = 1


def _cause(error: Exception) -> str:
    """NCCL's errors begin with a place in torch's source, and end with what went wrong."""
    first, last = f"{type(error).__name__}: {error}".splitlines()[0], str(error).partition("Last error:")[2].strip()
    return (f"{type(error).__name__}: {last.splitlines()[0]}" if last else first)[:300]


def _timed(torch: Any, rank: int, size: int, device: str, most_bytes: int, window: float) -> tuple[float, int]:
    """Return the bus bandwidth in GB/s, as nccl-tests defines it, and how many sums were wrong at that size.

    The message grows until it takes a window's time, so a slow link does not take for ever.
    """

    def seconds_of(values: Any, count: int) -> float:
        """The slowest rank's, so that all take the same next step."""
        began = time.perf_counter()
        for _ in range(count):
            torch.distributed.all_reduce(values)
        values[:1].cpu()
        taken = torch.tensor([time.perf_counter() - began], device=device)
        torch.distributed.all_reduce(taken, torch.distributed.ReduceOp.MAX)
        return float(taken) / count

    # Checking the sums takes several times the message's memory.
    room = MOST_CPU_BYTES if device == "cpu" else torch.cuda.mem_get_info(device)[0] // 8
    least = torch.tensor([float(min(most_bytes, room))], device=device)
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    most = float(least)
    length = FIRST_TIMED_BYTES
    while True:
        values = torch.zeros(length // 4, device=device)
        seconds = min(seconds_of(values, 1) for _ in range(2))  # the first makes the connections
        if seconds >= window or 4 * length > most:
            break
        length *= 4
    taken = median(seconds_of(values, max(1, round(window / seconds))) for _ in range(WINDOWS))
    pattern = torch.arange(len(values), dtype=torch.int32, device=device).remainder_(1021)
    torch.distributed.all_reduce(values.copy_(pattern).add_(rank))
    wrong = int(torch.count_nonzero(values.sub_(size * (size - 1) // 2).sub_(pattern.mul_(size))))
    return length / taken * 2 * (size - 1) / size / 1e9, wrong


def _reduce(
    reports: Connection, rank: int, size: int, url: str, device: str, most_bytes: int, window: float, seconds: float
) -> str | None:
    import torch
    import torch.distributed as distributed

    if device != "cpu":
        torch.cuda.set_device(device)  # or every rank would also take memory on the first GPU
    values = torch.full((WORDS,), float(rank + 1), device=device)
    reports.send({"stage": "join"})
    backend = "gloo" if device == "cpu" else "nccl"
    distributed.init_process_group(backend, url, timedelta(seconds=seconds), size, rank)
    reports.send({"stage": "reduce"})
    distributed.all_reduce(values)
    wrong = int((values != size * (size + 1) // 2).sum())
    fault = f"{wrong} of {WORDS} sums are wrong" if wrong else None
    if most_bytes:
        rate, wrong = _timed(torch, rank, size, device, most_bytes, window)
        fault = fault or (f"{wrong} sums of a large message are wrong" if wrong else None)
        reports.send({"rate": rate})
    # Rank 0 keeps the store, and must not leave while another still needs it.
    distributed.all_reduce(values[:1])
    values[:1].cpu()
    reports.send({"stage": "sum"})
    return fault


def _rank(reports: Connection, *arguments: Any) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # One that is stuck in the driver cannot be killed, and must not hold the caller's pipe open.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        fault = _reduce(reports, *arguments)
    except Exception as error:
        fault = _cause(error)
    reports.send({"fault": fault, "stuck": False})
    # Its peers may still use its buffers. It ends when the caller kills it, or else by itself.
    time.sleep(arguments[-1])


def _death(process: Any) -> str:
    process.join(1)
    status = process.exitcode or 0
    return f"its process ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def transport_in(log: str) -> dict[str, Any]:
    """Read which network NCCL took. A rank that sends nothing to another host only names its choice."""
    ways = re.findall(r"\[(?:send|receive)\] via NET/([^/\n]+)/\d+(\S*)", log)
    names = [name for name, _ in ways] or re.findall(r"Using network (.+)", log)
    return {
        "transport": "Socket" if "Socket" in names else names[0].strip() if names else None,
        "gpudirect": all("/GDRDMA" in rest for _, rest in ways) if ways else None,
    }


def main(
    devices: list[str],
    seconds: float,
    first: int = 0,
    size: int = 0,
    url: str = "",
    most_bytes: int = 0,
    window: float = 0,
) -> dict[str, Any]:
    """Without `size` and `url`, these are all the ranks, and they meet in a file. `stuck` ones had not ended.

    With `most_bytes`, the all-reduce is timed too.
    """
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    logged = most_bytes and size
    if logged:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=f"{os.getcwd()}/nccl.%p")
    url, deadline = url or f"file://{os.getcwd()}/ranks", time.monotonic() + seconds
    ranks = [{"stage": "start", "fault": f"no result within {seconds:.0f} s", "stuck": True} for _ in devices]
    context, processes = multiprocessing.get_context("fork"), []  # safe, since torch is not imported yet
    running: dict[Any, int] = {}
    for place, device in enumerate(devices):
        reader, writer = context.Pipe(duplex=False)
        arguments = (writer, first + place, size or len(devices), url, device, most_bytes, window, seconds)
        processes.append(context.Process(target=_rank, args=arguments))
        processes[-1].start()
        writer.close()
        running[reader] = place
    while running and time.monotonic() < deadline:
        ready: list[Any] = wait(list(running), deadline - time.monotonic())
        for reader in ready:
            rank = ranks[running[reader]]
            try:
                rank.update(reader.recv())
            except EOFError:
                rank.update(fault=_death(processes[running[reader]]), stuck=False)
            if not rank["stuck"]:
                del running[reader]
                if rank["stage"] != "sum":  # the others would wait for it in vain
                    deadline = 0
    for process in processes:
        process.kill()
    gone_by = time.monotonic() + 5
    for process in processes:  # the next trial needs the GPUs' memory
        process.join(max(0, gone_by - time.monotonic()))
    if not logged:
        return {"ranks": ranks}
    log = "".join(path.read_text(errors="replace") for path in Path().glob("nccl.*"))
    return {"ranks": ranks, **({"transport": "gloo"} if devices[0] == "cpu" else transport_in(log))}
