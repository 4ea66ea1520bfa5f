"""Lists the packages of an environment that gpufleet did not install, importing none of them."""

from __future__ import annotations

import platform
import sys
import sysconfig
from importlib.metadata import distributions


def main() -> dict[str, object]:
    packages = [
        {"name": found.metadata["Name"], "version": found.version, "requires": found.requires or []}
        for found in distributions()
        if "Name" in found.metadata and "Version" in found.metadata
    ]
    return {
        "python": platform.python_version(),
        "path": [entry for entry in sys.path if entry],
        "include": sysconfig.get_path("include"),
        "lib": f"{sys.base_prefix}/lib",
        "packages": packages,
    }
