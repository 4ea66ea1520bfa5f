"""A stack's lock, NAME.lock.json."""

from collections.abc import Collection
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import digest_of, read_record
from gpufleet.errors import UsageError
from gpufleet.resources import builtin_and_own
from gpufleet.stacks.catalogue import Catalogue, Transformers, load_catalogues

SUFFIX = ".lock.json"
LOCK_FORMAT = 2

Dotted = Annotated[str, BeforeValidator(str), Field(pattern=r"^\d+(\.\d+)*$")]
MajorMinor = Annotated[str, Field(pattern=r"^\d+\.\d+$")]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"


class StackSpec(BaseModel):
    """What a recipe says and its lock repeats. stacks/cu130.toml explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    automatic: bool = False
    python: MajorMinor
    cuda: MajorMinor
    least_driver: Dotted
    least_glibc: MajorMinor
    architectures: list[tuple[int, int]]
    toolkit: str
    imports: list[str]
    deepspeed_ops: dict[Literal["cpu", "cuda"], list[str]] = Field(min_length=2)


class Package(BaseModel):
    name: str
    version: str
    file: str = Field(pattern=r"^\w[^/]*$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int
    subdir: str | None = None


class Extra(BaseModel):
    """Packages that only the hosts with a certain kind of service install."""

    imports: list[str]
    pypi: list[Package]


class Lockfile(StackSpec):
    format: Literal[1, 2] = 2
    name: str = Field(pattern=NAME_PATTERN)
    installer: Package
    conda: list[Package]
    pypi: list[Package]
    extras: dict[str, Extra] = {}
    catalogues: list[Catalogue] = Field(default=[], exclude=True)
    """Those of the workspace. They are no part of the lock's file, nor of its digest."""

    @property
    def packages(self) -> list[Package]:
        return [self.installer, *self.conda, *self.pypi]

    def version_of(self, name: str) -> str | None:
        return next((package.version for package in [*self.pypi, *self.conda] if package.name == name), None)

    @property
    def has_torch(self) -> bool:
        return bool(self.version_of("torch") or self.version_of("pytorch"))

    @property
    def transformers(self) -> Transformers | None:
        version = self.version_of("transformers")
        return Transformers.of(version, self.catalogues) if version else None

    def with_extras(self, names: Collection[str]) -> "Lockfile":
        """The lock as a host that needs those extras installs it."""
        chosen = [extra for name, extra in self.extras.items() if name in names]
        if not chosen:
            return self
        pypi = {package.name: package for package in chain(self.pypi, *(extra.pypi for extra in chosen))}
        imports = [*self.imports, *(name for extra in chosen for name in extra.imports)]
        fields = {name: getattr(self, name) for name in Lockfile.model_fields}
        return Lockfile.model_validate(fields | {"pypi": list(pypi.values()), "imports": imports})

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(package.sha256 for package in self.packages))


def describe_errors(path: Path, error: ValidationError) -> str:
    return "\n".join(f"{path}: {'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5])


def read_lock(path: Path) -> Lockfile:
    try:
        return Lockfile.model_validate(
            {**(read_record(path, LOCK_FORMAT) or {}), "name": path.name.removesuffix(SUFFIX)}
        )
    except HostError as failure:
        raise UsageError(str(failure)) from None
    except ValidationError as error:
        raise UsageError(f"{describe_errors(path, error)}\n  fix: Make it again with `invoke lock`.") from None


def load_locks(workspace: Path) -> dict[str, Lockfile]:
    """A workspace's lock replaces a built-in one of the same name."""
    paths = [path for folder in builtin_and_own(workspace, "stacks") for path in sorted(folder.glob(f"*{SUFFIX}"))]
    catalogues = load_catalogues(workspace)
    return {lock.name: lock.model_copy(update={"catalogues": catalogues}) for lock in map(read_lock, paths)}
