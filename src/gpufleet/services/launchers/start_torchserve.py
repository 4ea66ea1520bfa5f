"""Starts TorchServe 0.12 so that the JVM itself is the service: start_torchserve.py [torchserve's arguments]."""

import os
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from ts import model_server

FILES = Path(__file__).parent
# Workers listen on TEMP/.ts.sock.PORT, and a socket's path may have 107 bytes.
LONGEST_TEMP = 90


def become(command: list[str]) -> None:
    """torchserve --foreground exits 0 when the JVM fails, and leaves it running when told to stop."""
    command[command.index(model_server.TS_NAMESPACE)] = str(FILES / "ManagedModelServer.java")
    # Without these two, the JVM writes to /tmp and to the user's real home.
    os.execv(command[0], [command[0], "-XX:-UsePerfData", f"-Duser.home={Path.cwd()}", *command[1:]])


def prepare_keys() -> None:
    minutes = model_server.load_properties(str(FILES / "config.properties"))["token_expiration_min"]
    file = os.environ.get("GPUFLEET_API_KEY_FILE")
    given = Path(file).read_text() if file else None
    runpy.run_path(str(FILES / "torchserve_keys.py"))["prepare"](Path.cwd(), float(minutes), given)


def main() -> None:
    print("gpufleet: starting TorchServe")
    temporary = Path.cwd() / "tmp"
    # Each start unpacks every model there, and a killed TorchServe leaves them behind.
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    short = str(temporary) if len(bytes(temporary)) <= LONGEST_TEMP else f"/proc/{os.getpid()}/cwd/tmp"
    os.environ.update(TEMP=short, TMPDIR=short)
    prepare_keys()
    model_server.subprocess = SimpleNamespace(Popen=become)
    model_server.start()
    sys.exit("TorchServe did not start")


if __name__ == "__main__":
    main()
