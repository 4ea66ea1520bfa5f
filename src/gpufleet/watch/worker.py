"""Starting, asking and replacing the process that makes the rounds."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import gevent
from pydantic import BaseModel

from gpufleet.children import COMMAND_VARIABLE
from gpufleet.errors import UsageError
from gpufleet.rollout.deadlines import STORED_STEP_SECONDS
from gpufleet.watch import webhook
from gpufleet.watch.rounds import Healed, Memory, Round

Reply = TypeVar("Reply", bound=BaseModel)
# An inventory may read anything, so it is loaded anew after these even if no file of it has changed.
WORKER_ROUNDS, WORKER_SECONDS = 100, 900
ROUND_SECONDS = 900
HEALING_SECONDS = 2 * STORED_STEP_SECONDS
EXIT_SECONDS = 10


class RoundFailed(Exception):
    pass


def _files(inventory: str) -> dict[Path, int]:
    """When each file that a round rests on was last written."""
    folder = Path(inventory) if os.path.isdir(inventory) else Path(inventory).parent
    beside = [
        Path(inventory),
        *Path().glob("*.py"),
        *(one for end in ("py", "ini", "y*ml") for one in folder.glob(f"*.{end}")),
    ]
    trees = [
        base / name
        for base in (Path(), folder)
        for name in ("checks", "stacks", "group_data", "group_vars", "host_vars")
    ]
    found = {}
    for path in [*beside, *(one for tree in trees for one in tree.rglob("*") if "__pycache__" not in one.parts)]:
        with suppress(OSError):
            found[path] = 0 if path.is_dir() and path != Path(inventory) else path.stat().st_mtime_ns
    return found


class Worker:
    """The watch's end of cli/watch_worker.py."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._files: dict[Path, int] = {}
        self._began, self._rounds = 0.0, 0

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # its reply says why
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _receive(self, kind: type[Reply], seconds: float) -> Reply:
        assert self._process and self._process.stdout
        line = None
        with gevent.Timeout(seconds, False):
            line = self._process.stdout.readline()
        if line and line.endswith(b"\n") and not line.startswith(b'{"error"'):
            return kind.model_validate_json(line)
        self.close()
        if line and line.endswith(b"\n"):
            raise UsageError(json.loads(line)["error"])
        cause = f"has not ended after {seconds:.0f} s" if line is None else "has crashed"
        raise RoundFailed(
            f"the process that validates {cause}\n  fix: Read the watch's log, and try `invoke validate`."
        )

    def round(self, memory: Memory) -> Round:
        files, is_old = _files(self._settings["inventory"]), time.monotonic() - self._began > WORKER_SECONDS
        if self._process is None or is_old or self._rounds >= WORKER_ROUNDS or files != self._files:
            self.close()
            env = {name: value for name, value in os.environ.items() if name != webhook.VARIABLE}
            # With -P, a file in the workspace does not stand in for a library.
            argv = [sys.executable, "-P", "-m", "gpufleet.cli.watch_worker"]
            self._process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env | {COMMAND_VARIABLE: "heal"}
            )
            self._files, self._began, self._rounds = files, time.monotonic(), 0
            self._send(json.dumps(self._settings))
        self._rounds += 1
        self._send(memory.model_dump_json(exclude={"hosts"}))
        return self._receive(Round, ROUND_SECONDS + 10 * self._settings["timeout"])

    def healed(self) -> Healed:
        return self._receive(Healed, HEALING_SECONDS)

    def close(self, seconds: float = EXIT_SECONDS) -> None:
        """A step that it has begun ends on its host."""
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait(EXIT_SECONDS)
            process.stdout.close()
