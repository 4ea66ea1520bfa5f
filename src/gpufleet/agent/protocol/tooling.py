"""What a probe reads of torch, DeepSpeed and the tools that build their extensions, in any Python environment."""

from typing import TypedDict


class Code(TypedDict):
    binary: list[tuple[int, int]]
    ptx: list[tuple[int, int]]


class Torch(TypedDict):
    version: str
    cuda: str | None
    code: Code | None


class DeepSpeed(TypedDict):
    op_code: dict[str, Code]
    interchangeable_cuda: list[str] | None


class Compiler(TypedDict):
    name: str
    gcc: int | None
    glibcxx: int | None


class Toolkit(TypedDict):
    home: str
    version: str | None
    error: str | None
    missing: list[str]
    newest_gcc: int | None
    compiler: Compiler | None
    nvcc_compiler: Compiler | None
    ninja: bool
    python_headers: bool
    loaded_glibcxx: int | None


class Tooling(TypedDict):
    torch: Torch | None
    deepspeed: DeepSpeed | None
    toolkit: Toolkit | None
