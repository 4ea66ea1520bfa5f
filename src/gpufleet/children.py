"""Running one of our own commands as a child process."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

INTERRUPTED = 130
# The task that a user typed. Hosts record it with each change, also of the deploys that the task starts.
COMMAND_VARIABLE = "GPUFLEET_COMMAND"


def call(argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> int:
    """On Ctrl-C, subprocess.call would kill the child before it has let go of its hosts or its own children."""
    child = subprocess.Popen(argv, env=env)
    earlier = signal.signal(signal.SIGTERM, lambda *_: child.terminate())  # or a watch would outlive its invoke
    try:
        status = child.wait()
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)  # a terminal signals the child too
        child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(20)
        child.kill()
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 128 - status if status < 0 else status
