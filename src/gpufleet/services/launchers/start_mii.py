"""Runs DeepSpeed-MII 0.3 as one service: start_mii.py CONFIG SECONDS.

mii.serve waits for its ranks without a deadline, and leaves its children running whether it returns or raises.
"""

import json
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

OWNER = "GPUFLEET_SERVICE"
STOP_SECONDS = 10


def own_processes() -> list[psutil.Process]:
    """Those that have inherited the variable, since the ranks may have lost their parent, and their descendants.

    A process that was started a moment ago shows no variables until its execve is over.
    """
    launcher = psutil.Process()
    spared = {launcher, *launcher.parents()}
    found = set(launcher.children(recursive=True))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in spared and process not in found and process.environ().get(OWNER) == os.environ[OWNER]:
                found.add(process)
                found.update(process.children(recursive=True))
    return list(found)


def stop_children() -> None:
    """Until none is left, since one may start another between being found and being signalled."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + STOP_SECONDS
        while (children := own_processes()) and (seconds := deadline - time.monotonic()) > 0:
            for child in children:
                with suppress(psutil.Error):
                    child.send_signal(number)
            psutil.wait_procs(children, seconds)


def with_current_ids(options: dict[str, Any]) -> dict[str, Any]:
    ids = {int(planned): now for planned, now in json.loads(os.environ.get("GPUFLEET_GPU_IDS", "{}")).items()}
    if all(planned == now for planned, now in ids.items()):
        return options
    hostfile = Path.cwd() / "hostfile"
    hostfile.write_text(f"localhost slots={max(ids.values()) + 1}\n")
    replicas = [[ids[planned] for planned in replica] for replica in options["device_map"]["localhost"]]
    return options | {"device_map": {"localhost": replicas}, "hostfile": str(hostfile)}


def end(status: int, why: str) -> NoReturn:
    """Signal handlers call this, and raise nothing: an exception inside torch's C++ aborts the process."""
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):
        os.write(1, f"{why}\n".encode(errors="replace"))  # the signal may have come inside a print
    stop_children()
    os._exit(status)


def serve(config: str, seconds: int) -> None:
    too_late = f"TimeoutError: MII's ranks did not start within {seconds} s (`start_timeout`)"
    signal.signal(signal.SIGALRM, lambda *_: end(1, too_late))
    signal.alarm(seconds)
    import mii

    mii.serve(**with_current_ids(json.loads(Path(config).read_text())))
    signal.alarm(0)
    pid, status = os.wait()
    raise RuntimeError(f"a part of MII (pid {pid}) ended with status {os.waitstatus_to_exitcode(status)}")


def main() -> None:
    print("gpufleet: starting DeepSpeed-MII")
    signal.signal(signal.SIGTERM, lambda *_: end(0, "stopping"))
    stop_children()  # those of a launcher that was killed
    try:
        serve(sys.argv[1], int(sys.argv[2]))
    except (Exception, SystemExit):
        end(1, traceback.format_exc().rstrip())


if __name__ == "__main__":
    main()
