"""CUDA toolkits, and the other tools that an extension build calls."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

from ..core import trust
from ..core.common import HostError, run, which

if TYPE_CHECKING:
    from ..protocol.stacks import HostToolkit
    from ..protocol.tooling import Compiler, Toolkit

NO_NVCC = "this stack has no nvcc"

CALL_SECONDS = 15
HEADERS = ("cuda_runtime.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand.h")
LIBRARIES = ("libcudart.so", "libcublas.so", "libcurand.so")
LIBRARY_LIMIT = 64 << 20
# What a build with a host's toolkit runs and includes.
_BUILD_PARTS = ("bin/nvcc", "bin/ptxas", "bin/cudafe++", "nvvm/bin/cicc", "include/cuda_runtime.h")
_TARGET = "targets/x86_64-linux"


def _nvcc(home: Path) -> tuple[str | None, str | None]:
    """Its version, or else why it has none."""
    try:
        output = run([home / "bin/nvcc", "--version"], CALL_SECONDS, found=True)
    except HostError as failure:
        return None, " ".join(failure.message.split())
    release = re.search(r"release (\d+\.\d+)", output)
    if release is None or NO_NVCC in output:
        return None, NO_NVCC if release else f"{home}/bin/nvcc names no release"
    return release[1], None


def home_for(env: Mapping[str, str]) -> Path:
    """The toolkit that torch.utils.cpp_extension takes in that environment."""
    nvcc = which("nvcc", path=env.get("PATH"))
    return Path(env.get("CUDA_HOME") or env.get("CUDA_PATH") or (Path(nvcc).parents[1] if nvcc else "/usr/local/cuda"))


def on_host(named: str | None) -> list[HostToolkit]:
    """The host's own toolkits that can compile, or only the one that the inventory names.

    Root loads what a toolkit builds, and so do like hosts. So one that another user can write does not count.
    """
    usual = [home_for(os.environ), *Path("/usr/local").glob("cuda*"), *Path("/opt").glob("cuda*"), Path("/usr")]
    homes = sorted({home.resolve() for home in ([Path(named)] if named else usual)})
    found = [
        (home, _nvcc(home)[0])
        for home in homes
        if all(os.path.exists(home / name) for name in ("bin/nvcc", "include/cuda_runtime.h"))
        and not (os.geteuid() == 0 and any(trust.other_writer(home / name) for name in _BUILD_PARTS))
    ]
    return [{"home": str(home), "version": version} for home, version in found if version]


def _find(home: Path, folders: tuple[str, ...], name: str) -> Path | None:
    return next((home / folder / name for folder in folders if os.path.exists(home / folder / name)), None)


def _newest_glibcxx(library: Path) -> int | None:
    try:
        return max(map(int, re.findall(rb"GLIBCXX_3\.4\.(\d+)", trust.read(library, LIBRARY_LIMIT))), default=None)
    except OSError:
        return None


def _compiler(name: str, env: Mapping[str, str]) -> Compiler | None:
    try:
        macros = run([*name.split(), "-x", "c++", "-dM", "-E", os.devnull], CALL_SECONDS, env=env, found=True)
        library = run([*name.split(), "-print-file-name=libstdc++.so"], CALL_SECONDS, env=env, found=True).strip()
    except HostError:
        return None
    gcc = None if "__clang__" in macros else re.search(r"#define __GNUC__ (\d+)", macros)
    return {"name": name, "gcc": int(gcc[1]) if gcc else None, "glibcxx": _newest_glibcxx(Path(library))}


def examine(env: Mapping[str, str], python_include: Path, python_lib: Path) -> Toolkit:
    """The tools as a build in that environment finds them."""
    home = home_for(env)
    includes, libraries = ("include", f"{_TARGET}/include"), ("lib64", "lib", f"{_TARGET}/lib", "lib/x86_64-linux-gnu")
    config = _find(home, includes, "crt/host_config.h") or _find(home, includes, "host_config.h")
    newest_gcc = re.search(r"#if __GNUC__ > (\d+)", trust.text(config) if config else "")
    # torch gives nvcc $CC. Without that nvcc takes gcc, unless it is Debian's, which looks for one that it accepts.
    for_nvcc = env.get("CC") or (None if home == Path("/usr") else "gcc")
    version, error = _nvcc(home)
    return {
        "home": str(home),
        "version": version,
        "error": error,
        "missing": [
            *(name for name in HEADERS if not _find(home, includes, name)),
            *(name for name in LIBRARIES if not _find(home, libraries, name)),
        ],
        "newest_gcc": int(newest_gcc[1]) if newest_gcc else None,
        "compiler": _compiler(env.get("CXX") or "c++", env),
        "nvcc_compiler": _compiler(for_nvcc, env) if for_nvcc else None,
        "ninja": which("ninja", path=env.get("PATH")) is not None,
        "python_headers": os.path.exists(python_include / "Python.h"),
        "loaded_glibcxx": _newest_glibcxx(python_lib / "libstdc++.so.6"),
    }
