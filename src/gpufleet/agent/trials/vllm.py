"""Asking vLLM whether it would take a service's settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..probe.runtime import run_as_service

if TYPE_CHECKING:
    from ..protocol.results import Interpreter, Verdict


def settings(
    runtime: Interpreter, arguments: list[str], with_model: bool, env: dict[str, str], timeout: float
) -> Verdict:
    """It sees the GPUs, on which a service may still run, and loads no weights."""
    asked = {"arguments": arguments, "with_model": with_model}
    return cast("Verdict", run_as_service(runtime, "vllm_settings", asked, timeout, env))
