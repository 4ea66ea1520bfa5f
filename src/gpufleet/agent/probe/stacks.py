"""The stacks that are installed on a host."""

from __future__ import annotations

from pathlib import Path

from ..core import fingerprint, records
from ..core.common import Json
from ..core.layout import Layout, site_packages, stack_environment
from . import (
    runtime,
)


def current_stack(layout: Layout, deep: bool, validating: bool) -> Json | None:
    folder = (layout.current / "stack").resolve()
    record = records.read(folder / fingerprint.RECORD, records.STACK)
    if record is None:
        return None
    found = {key: record[key] for key in ("id", "name", "lock_digest", "build")}
    found.update(fingerprint.compare(folder, record, deep), count=len(record["packages"]))
    site = [site_packages(folder, record["python"])]
    found["extensions"] = fingerprint.extensions(site)
    if validating:
        env = stack_environment(folder, record["build"]["accelerator"], Path("/"))
        found.update(runtime.examine(site, env, folder / f"include/python{record['python']}", folder / "lib"))
    if deep:
        where = {"python": f"{folder}/bin/python", "stack": str(folder), "accelerator": record["build"]["accelerator"]}
        found["proof"] = runtime.prove_as_service(
            {**where, "user": layout.user}, record["imports"], record["build"]["ops"]
        )
    return found
