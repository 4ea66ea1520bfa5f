"""Runs vLLM, and leaves nothing of it behind: start_vllm.py PATH/vllm serve ARGUMENT...

Its engine and its workers outlive a killed API server, and keep their GPUs. Their shared memory outlives them too. What
this cannot clear, because it was killed itself, it clears at its next start.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

OWNER = "GPUFLEET_SERVICE"
WORK = Path(os.environ[OWNER])
SHM = Path("/dev/shm")
# Together less than the 30 s after which its manager kills it.
STOP_SECONDS, KILL_SECONDS = 15, 10


def family() -> list[psutil.Process]:
    """By the variable that they inherit, since they may have lost their parent."""
    own = {os.getpid(), os.getppid()}  # its parent may be the launcher that ties it to other hosts
    everyone = psutil.process_iter(["environ"])
    return [one for one in everyone if (one.info["environ"] or {}).get(OWNER) == str(WORK) and one.pid not in own]


class Segments:
    """Its files in /dev/shm. Their names are like any other program's, so they are noted while it maps them."""

    def __init__(self) -> None:
        self.notes = WORK / "shm"
        self.notes.mkdir(exist_ok=True)
        self.others = set(self._present())
        self.first_seen: dict[str, float] = {}

    def _present(self) -> dict[str, int]:
        """The inodes of its user's files."""
        found = {}
        for path in SHM.glob("*"):
            with suppress(OSError):
                if (status := path.lstat()).st_uid == os.geteuid():
                    found[path.name] = status.st_ino
        return found

    def note(self) -> None:
        """A new file is looked for during a few seconds, since it is made before it is mapped."""
        now, present = time.monotonic(), self._present()
        self.first_seen = {name: self.first_seen.get(name, now) for name in present.keys() - self.others}
        new = [name for name, since in self.first_seen.items() if now - since < 5]
        mapped = set()
        for process in family() if new else ():
            with suppress(OSError):
                rows = map(bytes.split, Path(f"/proc/{process.pid}/maps").read_bytes().splitlines())
                # By inode, since a semaphore is mapped under another name.
                mapped |= {int(row[4]) for row in rows if row[5:] and row[5].startswith(b"/dev/shm/")}
        for name in (name for name in new if present[name] in mapped):
            with suppress(OSError):  # a full disk must not end the service
                (self.notes / name).touch()

    def delete(self) -> None:
        for note in self.notes.iterdir():
            with suppress(OSError):
                (SHM / note.name).unlink()
            note.unlink()


def clear(segments: Segments) -> None:
    deadline = time.monotonic() + KILL_SECONDS
    while (left := family()) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)
    segments.delete()
    shutil.rmtree(WORK / "tmp", ignore_errors=True)
    (WORK / "tmp").mkdir(mode=0o700, exist_ok=True)


def linkable_libcuda() -> Path:
    """Kernels are linked to the driver's library. The stack's linker looks in no folder of the host's."""
    folder = WORK / "tmp/lib"
    folder.mkdir(exist_ok=True)
    with suppress(OSError, StopIteration):  # without a driver it builds none
        ctypes.CDLL("libcuda.so.1")
        mapped = (Path(one.path) for one in psutil.Process().memory_maps())
        loaded = next(path for path in mapped if path.name.startswith("libcuda.so"))
        for name in ("libcuda.so", "libcuda.so.1"):
            (folder / name).symlink_to(loaded)
    return folder


def environment() -> dict[str, str]:
    """The service's `env` may have set these too."""
    libcuda = str(linkable_libcuda())
    added = {"PYTHONPATH": str(Path(__file__).parent), "LIBRARY_PATH": libcuda}
    paths = {name: ":".join(filter(None, [os.getenv(name), folder])) for name, folder in added.items()}
    return {"TRITON_LIBCUDA_PATH": libcuda, **os.environ, **paths}


def main() -> int:
    print("gpufleet: starting vLLM", flush=True)
    segments, stopped = Segments(), []
    clear(segments)
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    server = subprocess.Popen([sys.executable, *sys.argv[1:]], env=environment())
    while server.poll() is None and not stopped:
        time.sleep(0.5)
        segments.note()
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(STOP_SECONDS)
    clear(segments)
    if stopped:
        return 0
    if server.returncode < 0:  # so that its manager records the signal
        print(f"gpufleet: vLLM's API server was ended by {signal.Signals(-server.returncode).name}", flush=True)
        with suppress(OSError):
            signal.signal(-server.returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -server.returncode)
    # It exits with 0 after its engine has died.
    return server.returncode or 1


if __name__ == "__main__":
    sys.exit(main())
