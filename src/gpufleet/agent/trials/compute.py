"""Trials that start torch on one host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, cast

from ..probe.runtime import run_as_service

if TYPE_CHECKING:
    from ..protocol.results import ExtensionBuild, GpuFaults, Interpreter


def only(uuids: list[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


def devices(uuids: list[str]) -> list[str]:
    """Name those GPUs as torch does under `only`."""
    return [f"cuda:{place}" for place in range(len(uuids))]


def gpus(runtime: Interpreter, test: Literal["product", "copy"], uuids: list[str], timeout: float) -> GpuFaults:
    arguments = {"test": test, "devices": devices(uuids)}
    return cast("GpuFaults", run_as_service(runtime, "gpus", arguments, timeout, only(uuids)))


def extension(
    runtime: Interpreter, op: str, uuid: str | None, architectures: list[str], timeout: float
) -> ExtensionBuild:
    """For the CPU without `architectures`. With them and no GPU, it is built and loaded, but not run."""
    arguments = {
        "device": "cuda" if uuid else None if architectures else "cpu",
        "on_gpu": bool(architectures),
        "op": op,
    }
    env = {"TORCH_CUDA_ARCH_LIST": ";".join(architectures)} if architectures else {}
    found = run_as_service(runtime, "extension", arguments, timeout, {**env, **only([uuid] if uuid else [])})
    return cast("ExtensionBuild", {**found, "op": op})
