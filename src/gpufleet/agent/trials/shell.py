"""The commands of a site's own checks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.common import Exited
from ..core.common import run as run_program

if TYPE_CHECKING:
    from ..protocol.results import CommandOutput

OUTPUT_LIMIT = 64 << 10


def run(command: list[str], timeout: float) -> CommandOutput:
    try:
        return {"status": 0, "output": run_program(command, timeout, label="its command")[-OUTPUT_LIMIT:]}
    except Exited as exited:
        return {"status": exited.status, "output": exited.output[-OUTPUT_LIMIT:]}
