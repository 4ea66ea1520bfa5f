"""The Python environment that `python` names on an unmanaged host."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core import fingerprint, users
from ..core.common import run_script, which
from . import runtime

if TYPE_CHECKING:
    from ..protocol import readings
    from ..protocol.results import Interpreter


def examine(python: str, cuda_home: str | None, user: str, deep: bool) -> readings.Environment:
    if which(python) is None:
        return {"missing": True}
    env = runtime.activated(python, cuda_home)
    said = run_script(python, "metadata", {}, 60, env=env, found=True)
    folders = [Path(entry) for entry in said["path"]]
    extensions = fingerprint.extensions(folders)
    tooling = runtime.examine(folders, env, Path(said["include"]), Path(said["lib"]))
    found: readings.Environment = {
        "python": said["python"],
        "packages": [
            {"name": one["name"], "version": one["version"], "requires": one["requires"]} for one in said["packages"]
        ],
        "extensions": extensions,
        "torch": tooling["torch"],
        "deepspeed": tooling["deepspeed"],
        "toolkit": tooling["toolkit"],
    }
    if deep:
        names = {package["name"].lower() for package in found["packages"]}
        imports = sorted(names & {"torch", "transformers", "deepspeed"})
        known = user if users.named(user) else None
        where: Interpreter = {"python": python, "stack": None, "cuda_home": cuda_home, "user": known}
        found["proof"] = runtime.prove_as_service(where, imports, extensions["ops"] if extensions else [])
    return found
