"""The stacks that are installed on a host."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core import fingerprint, history, records
from ..core.layout import RELEASE, Layout, site_packages, stack_environment
from . import runtime

if TYPE_CHECKING:
    from ..protocol.results import Interpreter
    from ..protocol.stacks import SeenStack


def _examine(layout: Layout, folder: Path, deep: bool, validating: bool) -> SeenStack | None:
    record = records.read(folder / fingerprint.RECORD, records.STACK)
    if record is None:
        return None
    site, build = [site_packages(folder, record["python"])], record["build"]
    found: SeenStack = {
        "id": record["id"],
        "name": record["name"],
        "lock_digest": record["lock_digest"],
        "build": build,
        "count": len(record["packages"]),
        "changes": fingerprint.compare(folder, record, deep),
        "extensions": fingerprint.extensions(site),
    }
    if validating:
        env = stack_environment(folder, build["accelerator"], Path("/"))
        tools = runtime.examine(site, env, folder / f"include/python{record['python']}", folder / "lib")
        found["torch"], found["deepspeed"], found["toolkit"] = tools["torch"], tools["deepspeed"], tools["toolkit"]
    if deep:
        where: Interpreter = {"python": f"{folder}/bin/python", "stack": str(folder), "user": layout.user}
        where["accelerator"] = build["accelerator"]
        found["proof"] = runtime.prove_as_service(where, record["imports"], build["ops"])
    return found


def current_stack(layout: Layout, deep: bool, validating: bool) -> SeenStack | None:
    """Examine the host's own stack."""
    return _examine(layout, (layout.current / "stack").resolve(), deep, validating)


def other_stacks(layout: Layout, deep: bool, validating: bool) -> dict[str, SeenStack]:
    """Examine the further stacks of the current release, by id."""
    release = records.read(layout.current / RELEASE, records.RELEASE)
    ids = [one for one in history.stacks_of(release) if one != release["stack"]] if release else []
    found = {one: _examine(layout, (layout.stacks / one).resolve(), deep, validating) for one in ids}
    return {one: stack for one, stack in found.items() if stack}
