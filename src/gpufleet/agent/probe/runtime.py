"""The Python environment under examination: the current stack, or the one that `python` names."""

from __future__ import annotations

import os
import re
import resource
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Mapping

from ..core import systemd, trust, users
from ..core.common import HostError, Json, Watch, run_script, which
from ..core.disk import delete
from ..core.fingerprint import constants
from ..core.layout import stack_environment
from ..core.processes import login_environment
from ..core.users import User
from . import gpu_code, toolkits

if TYPE_CHECKING:
    from ..protocol.results import Interpreter
    from ..protocol.stacks import Build, Proof
    from ..protocol.tooling import DeepSpeed, Tooling, Torch

PROVE_SECONDS = 300
_QUIET_IMPORTS = {"LOGDIR": "", "HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
# As in systemd.service.j2. NCCL locks its buffers for InfiniBand, and a login often may lock only 8 MB.
UNIT_LIMITS = {resource.RLIMIT_NOFILE: 65536, resource.RLIMIT_MEMLOCK: resource.RLIM_INFINITY}


def activated(python: str, cuda_home: str | None) -> dict[str, str]:
    """An unmanaged environment, as its user would have it after activating it."""
    path = f"{Path(which(python) or python).parent}:{os.environ['PATH']}"
    return {
        **login_environment(),
        **os.environ,
        "PATH": path,
        "PYTHONDONTWRITEBYTECODE": "1",
        **({"CUDA_HOME": cuda_home} if cuda_home else {}),
    }


def _package(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if os.path.isdir(folder / name)), None)


def _torch(package: Path) -> Torch:
    found = constants(package / "version.py")
    return {"version": found.get("__version__", "0"), "cuda": found.get("cuda"), "code": gpu_code.in_torch(package)}


def _deepspeed(package: Path) -> DeepSpeed:
    ops = {path.name.partition(".")[0]: gpu_code.in_library(path) for path in package.rglob("*.so")}
    builder = trust.text(package / "ops/op_builder/builder.py")
    table = re.search(r"^cuda_minor_mismatch_ok = \{(.*?)\}", builder, re.MULTILINE | re.DOTALL)
    return {
        # The files are named fused_adam_op, ragged_ops and kernelsinference_core_ops.
        "op_code": {re.sub("^kernels|_op$", "", name): code for name, code in ops.items() if code},
        "interchangeable_cuda": re.findall(r"\d+\.\d+", table[1]) if table else None,
    }


def examine(folders: list[Path], env: Mapping[str, str], python_include: Path, python_lib: Path) -> Tooling:
    torch, deepspeed = _package(folders, "torch"), _package(folders, "deepspeed")
    return {
        "torch": _torch(torch) if torch else None,
        "deepspeed": _deepspeed(deepspeed) if deepspeed else None,
        "toolkit": toolkits.examine(env, python_include, python_lib) if torch else None,
    }


def _are_units(manager: str | None) -> bool:
    """Whether a stack's services run under systemd. Without a plan to name the manager, the default counts."""
    return manager == systemd.Systemd.name if manager else systemd.booted() and os.geteuid() == 0


def _inherited(manager: str | None) -> dict[str, str]:
    """Containers find the driver by this path. supervisord gives its services the login's, and systemd none."""
    path = os.environ.get("LD_LIBRARY_PATH")
    return {"LD_LIBRARY_PATH": path} if path and not _are_units(manager) else {}


def _take_unit_limits() -> None:
    """Take a unit's limits for this process, which ends with its request, and so for its children."""
    for kind, wanted in UNIT_LIMITS.items():
        try:
            resource.setrlimit(kind, (wanted, wanted))
        except ValueError:  # in a container not even root may pass the hard limit, and systemd then takes that
            resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)


def prove(folder: Path, build: Build, imports: list[str], home: Path, doing: str = "") -> Proof:
    """Import a new stack's packages and load its ops. The result has the error of each that failed."""
    env = {**stack_environment(folder, build["accelerator"], home), **_QUIET_IMPORTS, "TMPDIR": str(home)}
    env.update(_inherited(None))
    arguments = {"imports": imports, "ops": build["ops"]}
    result = run_script(folder / "bin/python", "prove", arguments, PROVE_SECONDS, env=env, cwd=home, doing=doing)
    return {"imports": result["imports"], "ops": result["ops"]}


def prove_as_service(runtime: Interpreter, imports: list[str], ops: list[str]) -> Proof:
    """The same, for an environment that is there already."""
    result = run_as_service(runtime, "prove", {"imports": imports, "ops": ops}, PROVE_SECONDS, _QUIET_IMPORTS)
    return {"imports": result["imports"], "ops": result["ops"]}


@contextmanager
def _scratch(user: User | None, fallback: str) -> Iterator[Path]:
    """Hardened hosts mount /tmp noexec, and nothing built there would load."""
    import tempfile

    places = ["/tmp" if user else tempfile.gettempdir(), "/var/tmp", fallback]  # root's TMPDIR may be closed
    usable = [one for one in places if os.access(one, os.W_OK) and not os.statvfs(one).f_flag & os.ST_NOEXEC]
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-", dir=next(iter(usable), None)))
    try:
        if user:
            os.chown(folder, user.uid, user.gid, follow_symlinks=False)
        yield folder
    finally:
        delete(folder)


def run_as_service(
    runtime: Interpreter, script: str, arguments: Json, timeout: float, env: Mapping[str, str], watch: Watch = None
) -> Json:
    """Run a script as the services' user, in a folder and with an extension cache that are deleted afterwards.

    It has their limits and their library path. Where that user is root, `trust.runner` chooses another. The result's
    `user` says who it was.
    """
    python = which(runtime["python"])
    if python is None:
        raise HostError(f"there is no program {runtime['python']}")
    other = trust.runner(python, found=True, user=runtime["user"])
    user = other or users.numbered(os.geteuid())
    with _scratch(other, runtime["stack"] or user.home) as folder:
        if runtime["stack"]:
            base = stack_environment(Path(runtime["stack"]), runtime["accelerator"], folder)
            base.update(_inherited(runtime.get("manager")))
            if _are_units(runtime.get("manager")):
                _take_unit_limits()
        else:
            home = user.home if os.path.isdir(user.home) else str(folder)
            base = {**activated(python, runtime["cuda_home"]), "HOME": home}
        caches = dict.fromkeys(("TMPDIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), str(folder))
        options = {"env": {**base, **caches, **env}, "cwd": folder, "found": True, "user": runtime["user"]}
        return {**run_script(python, script, arguments, timeout, watch=watch, **options), "user": user.name}
