"""What a release of transformers can load: stacks/transformers-VERSION.json.

It is kept beside the locks and not in them, so that every lock of that release has it, however old the lock is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ValidationError, field_validator

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import read_record
from gpufleet.errors import UsageError
from gpufleet.resources import builtin_and_own

PREFIX = "transformers-"


class Catalogue(BaseModel):
    format: Literal[1] = 1
    version: str
    model_types: dict[str, list[str]]
    """By the Auto class that takes them."""
    quantizations: list[str]
    caches_latents: bool
    """It keeps latent attention's keys and values compressed."""

    @field_validator("version")
    @classmethod
    def _is_a_version(cls, text: str) -> str:
        return str(Version(text))


@dataclass(frozen=True)
class Transformers:
    """A stack's release. Without a catalogue of its own, those of its major release tell what they can."""

    version: Version
    catalogues: list[Catalogue]

    @classmethod
    def of(cls, text: str, catalogues: list[Catalogue]) -> Self | None:
        try:
            version = Version(text)
        except InvalidVersion:
            return None
        own = [one for one in catalogues if Version(one.version) == version]
        return cls(version, own or [one for one in catalogues if Version(one.version).major == version.major])

    def __str__(self) -> str:
        return f"transformers {self.version}"

    def _has(self, listed: Callable[[Catalogue], bool]) -> bool | None:
        """Within a major release, models and methods are only added."""
        if any(listed(one) for one in self.catalogues if Version(one.version) <= self.version):
            return True
        return (
            False if any(not listed(one) for one in self.catalogues if Version(one.version) >= self.version) else None
        )

    def knows(self, model_type: str, auto_class: str) -> bool | None:
        return self._has(lambda one: model_type in one.model_types.get(auto_class, []))

    def has_quantizer(self, method: str) -> bool | None:
        return self._has(lambda one: method in one.quantizations)

    @property
    def caches_latents(self) -> bool:
        return bool(self._has(lambda one: one.caches_latents))

    def is_from(self, version: str) -> bool:
        return self.version >= Version(version)


def _read(path: Path) -> Catalogue:
    try:
        return Catalogue.model_validate(read_record(path))
    except HostError as failure:
        message = failure.message
    except ValidationError:
        message = f"{path} is not as `invoke lock` writes it"
    raise UsageError(
        f"{message}\n  fix: Delete it, and run `invoke lock --stack` with the stack that has that release."
    )


def load_catalogues(workspace: Path) -> list[Catalogue]:
    folders = builtin_and_own(workspace, "stacks")
    paths = [path for folder in folders for path in sorted(folder.glob(f"{PREFIX}*.json"))]
    found = [_read(path) for path in paths if not path.name.endswith(".lock.json")]  # a stack may have such a name
    return list({one.version: one for one in found}.values())
