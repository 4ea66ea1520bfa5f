"""A stack's lock, NAME.lock.json."""

from collections.abc import Collection, Mapping
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import digest_of, read_record
from gpufleet.agent.core.layout import TOOLS
from gpufleet.agent.protocol import stacks as protocol
from gpufleet.errors import UsageError
from gpufleet.resources import BUNDLED, builtin_and_own
from gpufleet.stacks.catalogue import Catalogue, Transformers, load_catalogues

SUFFIX = ".lock.json"
LOCK_FORMAT = 4
# What a stack runs unless it says otherwise. A host's own stack is chosen among those that run them all.
CLASSIC_KINDS = ("fastchat_controller", "fastchat_api", "fastchat_web", "fastchat_worker", "torchserve", "mii")

Dotted = Annotated[str, BeforeValidator(str), Field(pattern=r"^\d+(\.\d+)*$")]
MajorMinor = Annotated[str, Field(pattern=r"^\d+\.\d+$")]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"


class StackSpec(BaseModel):
    """What a recipe says and its lock repeats. stacks/cu130.toml explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    automatic: bool = False
    kinds: list[str] | None = None
    python: MajorMinor
    cuda: MajorMinor | None = None
    least_driver: Dotted | None = None
    least_glibc: MajorMinor
    architectures: list[tuple[int, int]] = []
    toolkit: str | None = None
    imports: list[str] = []
    programs: list[Annotated[str, Field(pattern=r"^\w[^/]*$")]] = []
    bytecode: bool = False
    deepspeed_ops: dict[Literal["cpu", "cuda"], list[str]] = {}

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if bool(self.cuda) != bool(self.least_driver):
            raise ValueError("give both cuda and least_driver, or neither")
        if (self.toolkit or self.architectures) and not self.cuda:
            raise ValueError("toolkit and architectures need cuda")
        if self.deepspeed_ops and not (len(self.deepspeed_ops) == 2 and self.toolkit):
            raise ValueError("deepspeed_ops needs a list for cpu, a list for cuda, and a toolkit")
        return self

    @property
    def runnable_kinds(self) -> tuple[str, ...]:
        return CLASSIC_KINDS if self.kinds is None else tuple(self.kinds)

    @property
    def is_general(self) -> bool:
        """Whether it runs all the classic kinds."""
        return self.kinds is None or set(CLASSIC_KINDS) <= set(self.kinds)

    @property
    def oldest_format(self) -> Literal[2, 3]:
        """The oldest that can hold it, so that earlier releases of gpufleet read as many locks as they can."""
        return 2 if self.deepspeed_ops and self.kinds is None and not (self.programs or self.bytecode) else 3


class Package(BaseModel):
    name: str
    version: str
    file: str = Field(pattern=r"^\w[^/]*$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int
    subdir: str | None = None

    def to_json(self) -> protocol.Package:
        return cast(protocol.Package, self.model_dump())


class Extra(BaseModel):
    """Packages that are installed only for a certain kind of service."""

    imports: list[str]
    pypi: list[Package]


class Lockfile(StackSpec):
    format: Literal[1, 2, 3, 4] = 3
    name: str = Field(pattern=NAME_PATTERN)
    installer: Package
    conda: list[Package]
    debian: list[Package] = []
    pypi: list[Package]
    extras: dict[str, Extra] = {}
    catalogues: list[Catalogue] = Field(default=[], exclude=True)
    """Those of the workspace. They are no part of the lock's file, nor of its digest."""

    @property
    def packages(self) -> list[Package]:
        return [self.installer, *self.conda, *self.debian, *self.pypi]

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
        """Return the lock with the packages of those extras among its own."""
        chosen = [extra for name, extra in self.extras.items() if name in names]
        if not chosen:
            return self
        pypi = {package.name: package for package in chain(self.pypi, *(extra.pypi for extra in chosen))}
        imports = [*self.imports, *(name for extra in chosen for name in extra.imports)]
        fields = {name: getattr(self, name) for name in Lockfile.model_fields}
        return Lockfile.model_validate(fields | {"pypi": list(pypi.values()), "imports": imports})

    def to_json(self) -> protocol.SentLock:
        return {
            "name": self.name,
            "python": self.python,
            "cuda": self.cuda,
            "toolkit": self.toolkit,
            "imports": self.imports,
            "programs": self.programs,
            "bytecode": self.bytecode,
            "installer": self.installer.to_json(),
            "conda": [package.to_json() for package in self.conda],
            "debian": [package.to_json() for package in self.debian],
            "pypi": [package.to_json() for package in self.pypi],
        }

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(package.sha256 for package in self.packages))


def describe_errors(path: Path, error: ValidationError) -> str:
    return "\n".join(
        ": ".join(filter(None, [str(path), ".".join(map(str, detail["loc"])), detail["msg"]]))
        for detail in error.errors()[:5]
    )


def read_lock(path: Path) -> Lockfile:
    try:
        return Lockfile.model_validate(
            {**(read_record(path, LOCK_FORMAT) or {}), "name": path.name.removesuffix(SUFFIX)}
        )
    except HostError as failure:
        raise UsageError(str(failure)) from None
    except ValidationError as error:
        raise UsageError(
            f"{describe_errors(path, error)}\n  fix: Make it again with `invoke lock --stack NAME`."
        ) from None


def load_locks(workspace: Path) -> dict[str, Lockfile]:
    """A workspace's lock replaces a built-in one of the same name."""
    paths = [path for folder in builtin_and_own(workspace, "stacks") for path in sorted(folder.glob(f"*{SUFFIX}"))]
    catalogues = load_catalogues(workspace)
    return {lock.name: lock.model_copy(update={"catalogues": catalogues}) for lock in map(read_lock, paths)}


def tools_lock(locks: Mapping[str, Lockfile]) -> Lockfile:
    """The stack of gpufleet's own tools. A workspace may have given that name to a stack for its services."""
    return _built_in_tools() if locks[TOOLS].runnable_kinds else locks[TOOLS]


@cache
def _built_in_tools() -> Lockfile:
    return read_lock(BUNDLED / "stacks" / f"{TOOLS}{SUFFIX}")
