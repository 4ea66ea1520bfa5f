"""TorchServe model archives, and the workspace files that they are made from."""

import json
import posixpath
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement

from gpufleet.agent.core.disk import digest_of, sha256_file
from gpufleet.agent.protocol.stacks import ArchiveRecipe, ArchiveRequest, PlacedFile
from gpufleet.services.requirements import read_requirements
from gpufleet.settings import Invalid
from gpufleet.yaml_limits import load_yaml


@dataclass(frozen=True)
class LocalFile:
    source: Path
    path: str
    """Its place in the archive."""
    sha256: str | None
    """None if it cannot be read."""
    size: int

    def to_json(self) -> PlacedFile:
        return {"file": "blob", "path": self.path, "sha256": self.sha256 or "", "size": self.size}


@cache
def _checksum(path: Path, modified: int) -> str:
    return sha256_file(path)


def local_file(source: Path, path: str | None = None) -> LocalFile:
    try:
        status = source.stat()
        return LocalFile(source, path or source.name, _checksum(source, status.st_mtime_ns), status.st_size)
    except OSError:
        return LocalFile(source, path or source.name, None, 0)


def local_files(source: Path) -> list[LocalFile]:
    """A file, or a folder's contents, as torch-model-archiver takes them."""
    if not source.is_dir():
        return [local_file(source)]
    files = [file for file in sorted(source.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    return [local_file(file, str(file.relative_to(source))) for file in files]


def _described(content: zipfile.ZipFile) -> Any:
    """What its manifest says of the model."""
    return json.loads(content.read("MAR-INF/MANIFEST.json"))["model"]


def version_in(archive: Path) -> str | None:
    try:
        with zipfile.ZipFile(archive) as content:
            return str(_described(content)["modelVersion"])
    except (OSError, zipfile.BadZipFile, LookupError, ValueError, TypeError):
        return None


def settings_in(archive: Path) -> dict[str, Any]:
    """Empty where it has no YAML. Raises Invalid for one that cannot be read, which TorchServe would go on without."""
    try:
        with zipfile.ZipFile(archive) as content:
            name = _described(content)["configFile"]
            text = content.read(posixpath.normpath(name))
    except (OSError, zipfile.BadZipFile, LookupError, ValueError, TypeError):
        return {}
    try:
        return dict(load_yaml(text) or {})
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        message = f"{name} in {archive.name} is no YAML of settings" + (f" (line {mark.line + 1})" if mark else "")
        raise Invalid(
            f"{message}, so none of it applies", "Build the archive again, or give them as `config`."
        ) from None


def requirements_in(archive: Path) -> list[Requirement]:
    """Those of the file that its manifest names."""
    try:
        with zipfile.ZipFile(archive) as content:
            name = _described(content)["requirementsFile"]
            return list(read_requirements(posixpath.normpath(name), content.read))
    except (OSError, zipfile.BadZipFile, LookupError, json.JSONDecodeError, UnicodeError, TypeError):
        return []


@dataclass(frozen=True)
class Archive:
    name: str
    parts: list[LocalFile]
    recipe: ArchiveRecipe | None
    """None for a finished archive, which is its only part."""

    @property
    def file(self) -> str:
        """Named by its content, so that a changed model is a changed setting. TorchServe refuses ".." in a name."""
        return f"{self.name.replace('.', '_')}-{digest_of([self.name, self.recipe, self._parts()])}.mar"

    def _parts(self) -> list[PlacedFile]:
        return [part.to_json() for part in self.parts]

    def to_json(self) -> ArchiveRequest:
        return {"name": self.name, "file": self.file, "parts": self._parts(), "recipe": self.recipe}
