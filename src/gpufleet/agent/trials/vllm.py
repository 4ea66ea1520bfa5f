"""Asking vLLM whether it would take a service's settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..probe.runtime import run_as_service

if TYPE_CHECKING:
    from ..protocol.results import Interpreter, Verdict


def settings(runtime: Interpreter, arguments: list[str], env: dict[str, str], timeout: float) -> Verdict:
    """It reads the GPUs through NVML, so it takes no memory from the service that still runs there."""
    return cast("Verdict", run_as_service(runtime, "vllm_settings", {"arguments": arguments}, timeout, env))
