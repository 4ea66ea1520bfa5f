"""A stack's CUDA_HOME: one folder of links, in the shape that builds expect of a toolkit."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.disk import delete, swap_link, write_text
from ..core.layout import site_packages
from ..probe.toolkits import NO_NVCC

if TYPE_CHECKING:
    from ..protocol.stacks import HostToolkit, SentLock

# The values of a lock's `toolkit` that are not a folder of site-packages.
FROM_CONDA, FROM_HOST = "conda", "host"
# Debian and Ubuntu put the toolkit's headers among the system's, which must not hide those of the stack's compiler.
_CUDA_HEADER = (
    r"(cub|crt|thrust|nv|mma|builtin_types|channel_descriptor|library_types|fatbinary_section)(\.h)?"
    r"|(cu(da|blas|fft|rand|solver|sparse|Complex)|nv(To|rtc|tx|functional)|sm_\d|cooperative_groups).*"
    r"|(common|device|driver|host|math|surface|texture|vector)_\w+\.h(pp)?"
)
# DeepSpeed's transformer ops include it, and call nothing of it. It has a package of its own, and adding that to
# the locks would install every stack anew.
_PROFILER_HEADER = "cuda_profiler_api.h"
_NO_PROFILER = "// Left empty by gpufleet. For the profiler's functions, derive a stack with NVIDIA's package of it.\n"


def _merge(folders: list[Path], target: Path) -> None:
    """Link what the folders hold. The first to have a name wins."""
    target.mkdir(parents=True)
    for folder in folders:
        for path in sorted(folder.glob("[!_]*")):
            wanted = folder != Path("/usr/include") or re.fullmatch(_CUDA_HEADER, path.name)
            if wanted and not (target / path.name).is_symlink():
                (target / path.name).symlink_to(path)


def _script(path: Path, text: str) -> None:
    write_text(path, f"#!/bin/sh\n{text}\n", 0o755)


def link(folder: Path, lock: SentLock, host_toolkit: HostToolkit | None) -> None:
    """Make the CUDA_HOME of a stack that has a toolkit."""
    assert lock["toolkit"] and lock["cuda"]
    site = site_packages(folder, lock["python"])
    home = folder / "cuda"
    delete(home)
    programs: Path | None
    if lock["toolkit"] == FROM_CONDA:
        programs, roots = folder, [folder / "targets/x86_64-linux", *sorted(site.glob("nvidia/*"))]
    elif lock["toolkit"] == FROM_HOST:
        programs = Path(host_toolkit["home"]) if host_toolkit else None
        roots = sorted(site.glob("nvidia/*"))
    else:
        programs = site / lock["toolkit"]
        roots = [programs]

    # nvcc generates code for its own headers. The libraries are torch's, which are the ones that get loaded.
    _merge([root / "include" for root in ([programs] if host_toolkit and programs else []) + roots], home / "include")
    if not (home / "include" / _PROFILER_HEADER).exists():
        write_text(home / "include" / _PROFILER_HEADER, _NO_PROFILER)
    (home / "lib64").mkdir()
    for library in (library for root in roots for library in sorted((root / "lib").glob("lib*"))):
        # NVIDIA's wheels lack the unversioned names that a linker looks for.
        for name in {library.name, "".join(library.name.partition(".so")[:2])}:
            swap_link(home / "lib64" / name, library)

    if programs is None:
        # On a host with a GPU, `import deepspeed` 0.15 runs `nvcc -V` and dies if it cannot.
        version = f'case "$1" in -V | --version) echo "{NO_NVCC}; torch has CUDA release {lock["cuda"]}, "; exit;; esac'
        advice = f"{NO_NVCC}: install a CUDA {lock['cuda'].partition('.')[0]} toolkit on the host, and deploy again"
        _script(home / "bin/nvcc", f"{version}\necho '{advice}' >&2\nexit 1")
        return
    # Wrappers, since nvcc looks for its profile beside the path that it was called by.
    for name in ("nvcc", "cuobjdump"):
        _script(home / "bin" / name, f'exec {shlex.quote(str(programs / "bin" / name))} "$@"')
    if host_toolkit:  # Debian's nvcc would look for the host's own compiler
        compiler = (
            f'case " $* " in *" -ccbin"* | *" --compiler-bindir"*) ;; *) set -- -ccbin {folder}/bin/g++ "$@";; esac'
        )
        _script(home / "bin/nvcc", f'{compiler}\nexec {shlex.quote(str(programs / "bin/nvcc"))} -I{home}/include "$@"')
