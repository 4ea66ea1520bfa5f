"""A stack's recipe (NAME.toml) and its lock (NAME.lock.json)."""

from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpufleet.agent.common import Failure
from gpufleet.agent.disk import digest_of, read_record
from gpufleet.errors import UsageError
from gpufleet.resources import builtin_and_own

SUFFIX = ".lock.json"


class Facts(BaseModel):
    """What a recipe says and its lock repeats. stacks/cu130.toml explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    automatic: bool = False
    python: str
    cuda: str
    least_driver: int
    least_glibc: str
    architectures: list[tuple[int, int]]
    toolkit: str
    imports: list[str]
    deepspeed_ops: dict[Literal["cpu", "cuda"], list[str]] = Field(min_length=2)


class Recipe(Facts):
    conda: list[str]
    pypi: list[str]


class Package(BaseModel):
    name: str
    version: str
    file: str = Field(pattern=r"^\w[^/]*$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int
    subdir: str | None = None


class Lock(Facts):
    format: Literal[1] = 1
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    installer: Package
    conda: list[Package]
    pypi: list[Package]

    @property
    def packages(self) -> list[Package]:
        return [self.installer, *self.conda, *self.pypi]

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(package.sha256 for package in self.packages))


def describe_errors(path: Path, error: ValidationError) -> str:
    return "\n".join(f"{path}: {'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5])


def read_lock(path: Path) -> Lock:
    try:
        return Lock.model_validate({**(read_record(path) or {}), "name": path.name.removesuffix(SUFFIX)})
    except Failure as failure:
        raise UsageError(str(failure)) from None
    except ValidationError as error:
        raise UsageError(f"{describe_errors(path, error)}\n  fix: Make it again with `invoke lock`.") from None


def load_locks(workspace: Path) -> dict[str, Lock]:
    """A workspace's lock replaces a built-in one of the same name."""
    paths = [path for folder in builtin_and_own(workspace, "stacks") for path in sorted(folder.glob(f"*{SUFFIX}"))]
    return {lock.name: lock for lock in map(read_lock, paths)}
