"""Trying a stack's own program, as for its verdict on a command line."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..probe.runtime import run_as_service
from .compute import only

if TYPE_CHECKING:
    from ..protocol.results import CommandOutput, Interpreter


def run(runtime: Interpreter, command: list[str], env: dict[str, str], timeout: float) -> CommandOutput:
    """As the services' user. It gets no GPU, since the service that it is to replace still runs there."""
    found = run_as_service(runtime, "program", {"command": command}, timeout, {**env, **only([])})
    return {"status": found["status"], "output": found["output"]}
