"""Finding a host's Python environments. They are anybody's, so only their files are read, and none is started."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple

from ..core import processes, trust, users
from ..core.common import at_once
from ..core.fingerprint import constants
from . import gpu_code

if TYPE_CHECKING:
    from ..protocol.survey import FoundEnvironment
    from ..protocol.tooling import Torch

# Where venv, uv, virtualenvwrapper, conda, pyenv, Poetry and gpufleet put them.
PLACES = (
    *("*", "*/.venv", "*/venv", "*/env", "*/envs/*", "*/*/.venv", "*/*/venv", "venvs/*", ".venvs/*", ".virtualenvs/*"),
    *(".pyenv/versions/*", ".cache/pypoetry/virtualenvs/*", "gpufleet/stacks/*", ".local/share/gpufleet/stacks/*"),
)
SHARED_FOLDERS = ("/opt", "/srv")
SYSTEM = "/usr"
# Of one folder, which may hold a data set.
MOST_ENTRIES = 300
MOST_ENVIRONMENTS = 100
MAPS_LIMIT = 8 << 20
_PYTHON = re.compile(r"python[\d.]*")
_MAPPED_TORCH = re.compile(r"(/[^\n]{1,1000}/torch)/lib/libtorch_python\.so")


class _Place(NamedTuple):
    """`root` is that of a container, and else empty. `torch` is the package that a process has loaded."""

    prefix: str
    root: str = ""
    torch: str = ""


def _names_in(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.name for entry in islice(entries, MOST_ENTRIES))
    return []


def _matching(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield folder
        return
    for name in _names_in(folder) if parts[0] == "*" else parts[:1]:
        if os.path.isdir(f"{folder}/{name}"):
            yield from _matching(f"{folder}/{name}", parts[1:])


def _program(prefix: str, root: str = "") -> str | None:
    names = (f"{prefix}/bin/python", f"{prefix}/bin/python3")
    return next((name for name in names if os.path.lexists(root + name)), None)


def _site_folders(prefix: str) -> list[str]:
    versions = [name for name in _names_in(f"{prefix}/lib") if _PYTHON.fullmatch(name)]
    own = [f"{prefix}/lib/{name}/{site}" for name in versions for site in ("site-packages", "dist-packages")]
    return [*_site_folders(f"{prefix}/local"), *own] if prefix.endswith(SYSTEM) else own


def _torch_in(package: str) -> Torch | None:
    found = constants(Path(package, "version.py"))
    version, cuda = found.get("__version__"), found.get("cuda")
    if not isinstance(version, str):
        return None
    cuda = cuda if isinstance(cuda, str) and re.fullmatch(r"[0-9]{1,3}\.[0-9]{1,3}", cuda) else None
    return {"version": version[:80], "cuda": cuda, "code": gpu_code.in_torch(Path(package))}


def _describe(place: _Place, pids: list[int]) -> FoundEnvironment | None:
    python, prefix = _program(place.prefix, place.root), place.root + place.prefix
    if python is None:
        return None
    packages = [place.root + place.torch] if place.torch else [f"{site}/torch" for site in _site_folders(prefix)]
    return {
        "python": python,
        "owner": users.numbered(os.stat(prefix).st_uid).name,
        "torch": next(filter(None, map(_torch_in, packages)), None),
        "pids": pids,
        "in_container": bool(place.root),
    }


def _started_from(pid: int, program: str) -> str:
    """The kernel names only the interpreter that a venv links to. The command has the venv's own link."""
    command = (processes.command_of(pid) or [""])[0]
    env = processes.environment_of(pid) or {}
    if "/" in command:
        paths = [os.path.join(os.readlink(f"/proc/{pid}/cwd"), command)]
    else:  # by the PATH, or it has renamed itself, as vLLM's processes do
        paths = [f"{folder}/{command}" for folder in env.get("PATH", "").split(":") if folder[:1] == "/"]
        paths += [f"{env[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name, "")[:1] == "/"]
    named = (Path(os.path.normpath(path)) for path in paths if _PYTHON.fullmatch(os.path.basename(path)))
    found = next((path for path in named if os.path.lexists(f"/proc/{pid}/root{path}")), Path(program))
    return str(found.parent.parent).rstrip("/") or SYSTEM


def _place_of(pid: int) -> _Place | None:
    try:
        program = os.readlink(f"/proc/{pid}/exe").replace(" (deleted)", "")
    except PermissionError:  # of another user's process, only the command can be read
        command = Path((processes.command_of(pid) or [""])[0])
        return _Place(str(command.parent.parent)) if command.is_absolute() and _PYTHON.fullmatch(command.name) else None
    if not _PYTHON.fullmatch(os.path.basename(program)):
        return None
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        mapped = _MAPPED_TORCH.search(maps.read(MAPS_LIMIT))
    root = "" if os.path.samefile(f"/proc/{pid}/root", "/") else f"/proc/{pid}/root"
    prefix, torch = _started_from(pid, program), mapped[1] if mapped else ""
    around = torch.rpartition("/lib/python")[0]
    if not os.path.exists(f"{root}{prefix}/pyvenv.cfg") and os.path.exists(f"{root}{around}/pyvenv.cfg"):
        prefix = around
    return _Place(prefix, root, torch)


def _in_use() -> list[FoundEnvironment]:
    found = []
    for pid in (pid for pid in processes.pids() if pid != os.getpid()):
        with suppress(OSError):  # it has ended
            place = _place_of(pid)
            found.append(place and _describe(place, [pid]))
    return list(filter(None, found))


def _below(folder: str) -> list[FoundEnvironment]:
    prefixes = [one for place in PLACES for one in _matching(folder, place.split("/"))]
    prefixes += [line for line in trust.text(f"{folder}/.conda/environments.txt").splitlines() if line[:1] == "/"]
    found = (_describe(_Place(prefix), []) for prefix in dict.fromkeys(prefixes) if "\0" not in prefix)
    own = list(islice(filter(None, found), MOST_ENVIRONMENTS))
    # What `pip install --user` has put there goes with the system's Python.
    for site in _site_folders(f"{folder}/.local"):
        for_system = _describe(_Place(SYSTEM, torch=f"{site}/torch"), [])
        if for_system and for_system["torch"]:
            own.append({**for_system, "owner": users.numbered(os.stat(site).st_uid).name})
    return own


def find(timeout: float) -> tuple[list[FoundEnvironment], dict[str, str]]:
    """Those in use, and those in the usual places. Also return what could not be searched, such as a dead mount."""
    homes = [
        users.numbered(uid).home for uid in {0, os.geteuid(), *filter(None, map(processes.uid_of, processes.pids()))}
    ]
    homes += [os.path.expanduser("~"), *(f"/home/{name}" for name in _names_in("/home"))]
    jobs: dict[str, Callable[[], list[FoundEnvironment]]] = {
        "the running processes": _in_use,
        SYSTEM: lambda: [one for one in [_describe(_Place(SYSTEM), [])] if one and one["torch"]],
        **{one: partial(_below, one) for one in sorted({*homes, *SHARED_FOLDERS}) if one not in ("", "/", "/proc")},
    }
    results, unread = at_once(jobs, timeout, quick=True)
    merged: dict[object, FoundEnvironment] = {}
    for one in (one for name in jobs for one in results.get(name, [])):
        first = merged.setdefault((one["python"], one["in_container"], str(one["torch"])), one)
        first["pids"] = sorted({*first["pids"], *one["pids"]})
    return list(merged.values()), unread
