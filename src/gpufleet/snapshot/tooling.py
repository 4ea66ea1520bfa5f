"""What a host builds extensions with, as its probe found it."""

from gpufleet.snapshot.hardware import Program
from gpufleet.snapshot.reading import Reading, Stored


class Code(Reading):
    """The compute capabilities that a library was compiled for."""

    binary: list[tuple[int, int]]
    ptx: list[tuple[int, int]] = []


class Torch(Reading):
    version: str
    cuda: str | None
    code: Code | None = None


class DeepSpeed(Reading):
    op_code: dict[str, Code] = {}
    interchangeable_cuda: list[str] | None = None
    """Older releases accept an nvcc of another minor than torch's only if both are listed."""


class HostToolkit(Stored):
    home: str
    version: str


class Compiler(Reading):
    name: str
    gcc: int | None
    glibcxx: int | None = None
    """N of the newest GLIBCXX_3.4.N in its libstdc++."""


class Toolkit(Reading):
    home: str
    version: str | None
    error: str | None = None
    missing: list[str] = []
    newest_gcc: int | None = None
    compiler: Compiler | None
    nvcc_compiler: Compiler | None = None
    ninja: bool
    python_headers: bool
    loaded_glibcxx: int | None = None
    """That of the environment's own libstdc++, if it has one."""


class BuildLock(Reading):
    path: str
    owner: str
    filesystem: str
    built_by: str | None = None
    holders: list[Program] = []
    workers: list[Program] = []
    hidden_processes: bool = False
    in_build_folder: bool = True


class BuildLocks(Reading):
    locks: list[BuildLock] = []
    unreadable: str | None = None
    unsearched: dict[str, str] = {}
    """Caches that are stuck or too large, each with the reason."""
    all_users: bool = True
