"""Turning a recipe into a lock: one file for each package, by name and hash, with no URL."""

import asyncio
import json
import os
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import rattler
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename
from pydantic import ValidationError
from uv import find_uv_bin

from gpufleet.agent.common import Failure, mask_credentials, run, say
from gpufleet.agent.disk import write_text
from gpufleet.agent.sources import Sources
from gpufleet.errors import UsageError
from gpufleet.stacks import origins
from gpufleet.stacks.lock import SUFFIX, Lock, Package, Recipe, describe_errors

SOLVE_SECONDS = 900


def read_recipe(path: Path) -> Recipe:
    try:
        return Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise UsageError(describe_errors(path, error)) from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None


def _solve_conda(specs: list[str], recipe: Recipe, sources: Sources, scratch: Path) -> list[Package]:
    system = {"__glibc": recipe.least_glibc, "__linux": "4.18", "__unix": "0"}
    virtual = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in system.items()
    ]
    gateway = rattler.Gateway(cache_dir=scratch / "repodata")
    solving = rattler.solve([sources.channel], specs, gateway, ["linux-64", "noarch"], virtual_packages=virtual)
    try:
        records = asyncio.run(asyncio.wait_for(solving, SOLVE_SECONDS))
    except Exception as error:  # rattler's exceptions share no base
        message = mask_credentials(f"cannot resolve the conda packages: {error or 'no answer in time'}")
        raise Failure(message, "Check the recipe's `conda` list, and the channel and proxy settings.") from None
    return [
        Package(
            name=record.name.normalized,
            version=str(record.version),
            file=record.file_name,
            sha256=(record.sha256 or b"").hex(),
            size=record.size or 0,
            subdir=record.subdir,
        )
        for record in sorted(records, key=lambda record: record.name.normalized)
    ]


def _ranked_tags(recipe: Recipe) -> dict[Tag, int]:
    python = tuple(map(int, recipe.python.split(".")))
    minors = range(int(recipe.least_glibc.split(".")[1]), 4, -1)
    names = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014", "manylinux2010", "manylinux1"]
    platforms = [f"{name}_x86_64" for name in names]
    abi = f"cp{python[0]}{python[1]}"
    tags = [*cpython_tags(python, [abi], platforms), *compatible_tags(python, abi, platforms)]
    return {tag: rank for rank, tag in enumerate(tags)}


def _file_name(entry: dict[str, Any]) -> str:
    return unquote(urlsplit(entry.get("url") or entry["path"]).path.rpartition("/")[2])


def _best_file(package: dict[str, Any], ranks: dict[Tag, int], sources: Sources) -> Package:
    def rank(wheel: dict[str, Any]) -> int:
        return min(ranks.get(tag, len(ranks)) for tag in parse_wheel_filename(_file_name(wheel))[3])

    wheels = [wheel for wheel in package.get("wheels", []) if rank(wheel) < len(ranks)]
    entry = min(wheels, key=rank) if wheels else package.get("sdist", {})
    if "sha256" not in entry.get("hashes", {}):
        raise Failure(f"the index has no file of {package['name']} with a checksum", "Name only released packages.")
    size = entry.get("size")
    if size is None:  # mirrors often leave it out
        with sources.open(entry["url"]) as response:
            size = int(response.headers["Content-Length"])
    sha256 = entry["hashes"]["sha256"]
    return Package(name=package["name"], version=package["version"], file=_file_name(entry), sha256=sha256, size=size)


def _solve_pypi(recipe: Recipe, sources: Sources, scratch: Path) -> list[Package]:
    (scratch / "wanted.in").write_text("\n".join(recipe.pypi))
    platform = f"x86_64-manylinux_{recipe.least_glibc.replace('.', '_')}"
    target = ["--python", sys.executable, "--python-version", recipe.python, "--python-platform", platform]
    run(
        [
            find_uv_bin(),
            "pip",
            "compile",
            "wanted.in",
            "--quiet",
            "--no-cache",
            *target,
            "--output-file",
            "pylock.toml",
        ],
        SOLVE_SECONDS,
        env={**os.environ, "UV_DEFAULT_INDEX": sources.index},
        cwd=scratch,
        doing="resolving the Python packages",
        fix="Check the recipe's `pypi` list, and the index and proxy settings.",
    )
    ranks = _ranked_tags(recipe)
    packages = tomllib.loads((scratch / "pylock.toml").read_text())["packages"]
    return [_best_file(package, ranks, sources) for package in packages]


def resolve(name: str, recipe: Recipe) -> Lock:
    sources = Sources(**origins.sources({}))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        say("resolving the conda packages")
        installer = _solve_conda(["micromamba"], recipe, sources, scratch)[0]
        conda = _solve_conda([f"python={recipe.python}", *recipe.conda], recipe, sources, scratch)
        pypi = _solve_pypi(recipe, sources, scratch)
    return Lock(**recipe.model_dump(exclude={"conda", "pypi"}), name=name, installer=installer, conda=conda, pypi=pypi)


def write_lock(lock: Lock, folder: Path) -> Path:
    """One package a line, so that a diff shows what moved."""

    def entry(key: str, value: Any) -> str:
        if key in ("conda", "pypi"):
            return f' "{key}": [\n' + ",\n".join(f"  {json.dumps(package)}" for package in value) + "\n ]"
        return f' "{key}": {json.dumps(value)}'

    fields = {"format": lock.format} | lock.model_dump(exclude={"name"}, exclude_none=True)
    path = folder / f"{lock.name}{SUFFIX}"
    write_text(path, "{\n" + ",\n".join(entry(key, value) for key, value in fields.items()) + "\n}\n")
    return path
