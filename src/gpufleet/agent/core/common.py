"""Failures, progress, child processes and threads with deadlines."""

from __future__ import annotations

import errno
import importlib.util
import json
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Optional, Sequence, TypeVar

from . import trust
from .failure import HostError as HostError

Json = Dict[str, Any]
Watch = Optional[Callable[[], None]]
T = TypeVar("T")

RESULT_MARK = "gpufleet-result:"
# The launchers print this first.
START_LINE = "gpufleet: starting"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PROGRESS_SECONDS = 20
SHARED_THREAD_SECONDS = 1
# Of a program's output. One that is another user's may never stop writing.
OUTPUT_LIMIT = 32 << 20


class Exited(HostError):
    """A program ended with a status other than 0."""

    def __init__(self, what: str, status: int, output: str, fix: str) -> None:
        super().__init__(f"{what}: exit status {status}\n{mask_credentials(_excerpt(output))}", fix)
        self.status = status
        self.output = output


_unattended = threading.Event()


def say(text: str) -> None:
    """Once the control machine is gone this raises, which ends the step."""
    try:
        print(text, flush=True)
    except OSError:
        if not _unattended.is_set():
            raise


def run_to_the_end() -> None:
    """From here on, neither a lost connection nor a Ctrl-C ends the step, since half of it would be worse than all."""
    _unattended.set()
    with suppress(PermissionError):  # under sshd it leads a session already
        os.setsid()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # children would inherit SIG_IGN


def mask_credentials(text: str) -> str:
    return re.sub(r"(://|^(?!\S*://))\S+@", r"\1***@", text)


def tail(text: str, lines: int) -> str:
    return "\n".join(text.splitlines()[-lines:])


def _excerpt(output: str) -> str:
    """A build ends in tracebacks, long after the compiler has said what is wrong."""
    end = tail(output, 30)
    errors = [line[:400] for line in output.splitlines() if re.search(r"\berror:|\bld: |nvcc fatal", line, re.I)]
    return "\n".join([end, *(f"Its first error: {line}" for line in errors[:1] if line not in end)])


def human_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def which(program: str, path: str | None = None) -> str | None:
    """shutil's would bring its compression libraries into every probe."""
    folders = [""] if "/" in program else (os.environ["PATH"] if path is None else path).split(":")
    found = (os.path.join(folder, program) for folder in folders)
    return next((one for one in found if os.path.isfile(one) and os.access(one, os.X_OK)), None)


def _start(
    argv: list[str], env: Mapping[str, str], cwd: Path | None, found: bool, user: str | None
) -> subprocess.Popen[bytes]:
    path = env.get("PATH", SYSTEM_PATH)
    program = which(argv[0], path if found else trust.own_path(path))
    if program is None:
        number = errno.EACCES if os.path.lexists(argv[0]) else errno.ENOENT
        raise OSError(number, os.strerror(number))
    runner = trust.runner(program, found, user)
    return subprocess.Popen(
        runner.command([program, *argv[1:]]) if runner else [program, *argv[1:]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=trust.environment(env, runner),
        cwd=cwd,
        start_new_session=True,
    )


def _output_of(process: subprocess.Popen[bytes], stdin: str, timeout: float, doing: str, watch: Watch) -> str:
    """Its end, once the program has ended. Raises TimeoutExpired."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(stdin.encode())
    started = reported = time.monotonic()
    output, waiting = bytearray(), select.poll()
    waiting.register(process.stdout, select.POLLIN)
    while time.monotonic() - started < timeout:
        if watch:
            watch()
        if doing and time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            say(f"{doing} ({reported - started:.0f} s)")
        if waiting.poll(200):
            block = os.read(process.stdout.fileno(), 1 << 16)
            if not block:
                process.wait(started + timeout - time.monotonic())
                return output.decode(errors="replace")
            output += block
            del output[:-OUTPUT_LIMIT]
    raise subprocess.TimeoutExpired(process.args, timeout)


def run(
    argv: Sequence[str | Path],
    timeout: float,
    *,
    doing: str = "",
    label: str = "",
    fix: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    found: bool = False,
    user: str | None = None,
    stdin: str = "",
    watch: Watch = None,
) -> str:
    """Run a program and return its output. With `doing`, report progress. Its children never outlive a failure.

    `trust.runner` decides as whom, from `found` and, for such a program, `user`. `watch` is called meanwhile, and ends
    the program by raising.
    """
    what = doing or label or " ".join(map(str, argv[:3]))
    if doing:
        say(doing)
    try:
        process = _start(list(map(str, argv)), os.environ if env is None else env, cwd, found, user)
    except OSError as error:
        raise HostError(f"cannot run {argv[0]}: {error.strerror}", fix) from None
    try:
        output = _output_of(process, stdin, timeout, doing, watch)
    except subprocess.TimeoutExpired:
        raise HostError(f"{what}: not finished after {timeout:.0f} s", fix) from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise Exited(what, process.returncode, output, fix)
    return output


def run_script(python: str | Path, script: str, arguments: Json, timeout: float, **options: Any) -> Json:
    """Call `main(**arguments)` of a module of scripts/ in another interpreter, and return its result."""
    name = f"{__name__.rsplit('.', 2)[0]}.scripts.{script}"
    source = importlib.util.find_spec(name).loader.get_source(name)  # type: ignore[union-attr]
    # A normal exit would wait for a thread that is stuck on a GPU or a peer.
    result_line = f"'\\n{RESULT_MARK}' + json.dumps(main(**json.loads(sys.argv[1])))"
    call = f"\nimport json, os, sys\nprint({result_line}, flush=True)\nos._exit(0)"
    output = run([python, "-c", source + call, json.dumps(arguments)], timeout, label=f"{python} ({script})", **options)
    if RESULT_MARK not in output:
        raise HostError(f"{python} is not a working Python 3.8 or newer")
    result: Json = json.loads(output.rpartition(RESULT_MARK)[2].splitlines()[0])
    return result


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise HostError(f"{what} within 60 s")
        time.sleep(0.1)


def at_once(
    jobs: Mapping[str, Callable[[], T]], timeout: float, quick: bool = False
) -> tuple[dict[str, T], dict[str, str]]:
    """Run each job in a thread. Return the results, and the reasons of those that raised or are still stuck.

    `quick` jobs cost less than their threads would, so they share one until it is held up.
    """
    results: dict[str, T] = {}
    errors: dict[str, str] = {}
    waiting = deque(jobs)

    def work() -> None:
        for name in iter(take, None):
            try:
                results[name] = jobs[name]()
            except HostError as failure:
                errors[name] = failure.message
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"

    def take() -> str | None:
        try:
            return waiting.popleft()
        except IndexError:
            return None

    def start() -> threading.Thread:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    deadline = time.monotonic() + timeout
    threads = [start()]
    left = len(jobs) + 1
    while quick and 0 < len(waiting) < left and time.monotonic() < deadline - timeout / 2:
        left = len(waiting)
        threads[0].join(min(SHARED_THREAD_SECONDS, timeout / 20))
    threads += [start() for _ in range(len(waiting))]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    done = dict(results)
    return done, {name: errors.get(name, f"no result within {timeout:.0f} s") for name in jobs if name not in done}
