"""Trials that start torch on one host."""

from __future__ import annotations

from ..core.common import Json
from ..probe.runtime import run_as_service


def only(uuids: list[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


def devices(uuids: list[str]) -> list[str]:
    """As torch names them under `only`."""
    return [f"cuda:{place}" for place in range(len(uuids))]


def gpus(runtime: Json, test: str, uuids: list[str], timeout: float) -> Json:
    return run_as_service(runtime, "gpus", {"test": test, "devices": devices(uuids)}, timeout, only(uuids))


def extension(runtime: Json, op: str, uuid: str | None, architectures: list[str], timeout: float) -> Json:
    """For the CPU without `architectures`. With them and no GPU, it is built and loaded, but not run."""
    arguments = {
        "device": "cuda" if uuid else None if architectures else "cpu",
        "on_gpu": bool(architectures),
        "op": op,
    }
    env = {"TORCH_CUDA_ARCH_LIST": ";".join(architectures)} if architectures else {}
    return run_as_service(runtime, "extension", arguments, timeout, {**env, **only([uuid] if uuid else [])})
