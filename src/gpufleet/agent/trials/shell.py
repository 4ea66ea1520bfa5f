"""The commands of a site's own checks."""

from __future__ import annotations

from ..core.common import Exited, Json
from ..core.common import run as run_program

OUTPUT_LIMIT = 64 << 10


def run(command: list[str], timeout: float) -> Json:
    try:
        return {"status": 0, "output": run_program(command, timeout, label="its command")[-OUTPUT_LIMIT:]}
    except Exited as exited:
        return {"status": exited.status, "output": exited.output[-OUTPUT_LIMIT:]}
