"""Turning a recipe into a lock: one file for each package, by name and hash, with no URL."""

import asyncio
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import rattler
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from gpufleet.agent.actions.sources import Sources
from gpufleet.agent.core.common import HostError, mask_credentials, run, say
from gpufleet.agent.core.disk import write_text
from gpufleet.stacks import debian, origins
from gpufleet.stacks.lock import SUFFIX, Extra, Lockfile, Package, StackSpec
from gpufleet.stacks.recipe import Recipe

SOLVE_SECONDS = 900


def _solve_conda(
    specs: list[str], recipe: Recipe, sources: Sources, scratch: Path, like: Iterable[Package] = ()
) -> list[Package]:
    """A package that `like` has gets the same file."""
    system = {"__glibc": recipe.least_glibc, "__linux": "4.18", "__unix": "0"} | (
        {"__cuda": recipe.cuda} if recipe.cuda else {}
    )
    virtual = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in system.items()
    ]
    gateway = rattler.Gateway(cache_dir=scratch / "repodata")
    same = [f"{one.name} =={one.version} {re.split(r'[.](conda|tar)', one.file.rpartition('-')[2])[0]}" for one in like]
    solving = rattler.solve(
        [sources.channel], specs, gateway, ["linux-64", "noarch"], virtual_packages=virtual, constraints=same
    )
    try:
        records = asyncio.run(asyncio.wait_for(solving, SOLVE_SECONDS))
    except Exception as error:  # rattler's exceptions share no base
        message = mask_credentials(f"cannot resolve the conda packages: {error or 'no answer in time'}")
        raise HostError(message, "Check the recipe's `conda` list, and the channel and proxy settings.") from None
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


def _best_wheel(package: dict[str, Any], ranks: dict[Tag, int]) -> dict[str, Any] | None:
    def rank(wheel: dict[str, Any]) -> int:
        return min(ranks.get(tag, len(ranks)) for tag in parse_wheel_filename(_file_name(wheel))[3])

    return min((wheel for wheel in package.get("wheels", []) if rank(wheel) < len(ranks)), key=rank, default=None)


def _locked(package: dict[str, Any], ranks: dict[Tag, int], sources: Sources) -> Package:
    entry = _best_wheel(package, ranks) or package.get("sdist", {})
    if "sha256" not in entry.get("hashes", {}):
        raise HostError(f"the index has no file of {package['name']} with a checksum", "Name only released packages.")
    size = entry.get("size")
    if size is None:  # mirrors often leave it out
        with sources.open(entry["url"]) as response:
            size = int(response.headers["Content-Length"])
    sha256 = entry["hashes"]["sha256"]
    return Package(name=package["name"], version=package["version"], file=_file_name(entry), sha256=sha256, size=size)


def _pins(packages: Iterable[Package]) -> list[str]:
    return [f"{package.name}=={package.version}" for package in packages]


class _PypiSolver:
    def __init__(self, recipe: Recipe, sources: Sources, scratch: Path) -> None:
        self.recipe, self.sources, self.scratch = recipe, sources, scratch
        self.ranks = _ranked_tags(recipe)
        self.only_wheels: set[str] = set()

    def _compile(self, wanted: list[str], output: str) -> str:
        (self.scratch / "wanted.in").write_text("\n".join(wanted))
        (self.scratch / "excluded.in").write_text(
            "".join(f"{name}; sys_platform == 'never'\n" for name in self.recipe.excluded)
        )
        platform = f"x86_64-manylinux_{self.recipe.least_glibc.replace('.', '_')}"
        options = [
            *("--python", sys.executable, "--python-version", self.recipe.python, "--python-platform", platform),
            *("--quiet", "--cache-dir", "cache", "--overrides", "excluded.in", "--output-file", output),
            *(f"--only-binary={name}" for name in self.only_wheels),
        ]
        # DeepSpeed's requirements differ with DS_ACCELERATOR.
        env = {name: value for name, value in os.environ.items() if not name.startswith("DS_")}
        run(
            [find_uv_bin(), "pip", "compile", "wanted.in", *options],
            SOLVE_SECONDS,
            env=env | {"UV_DEFAULT_INDEX": self.sources.index},
            cwd=self.scratch,
            fix="Check the recipe's `pypi` list, and the index and proxy settings.",
        )
        return (self.scratch / output).read_text()

    def _has_wheels(self, package: dict[str, Any]) -> bool:
        with self.sources.open(f"{self.sources.index.rstrip('/')}/{package['name']}/") as page:
            return bool(
                re.search(rf"-{re.escape(package['version'])}-[^<\"]*manylinux[^<\"]*\.whl", page.read().decode())
            )

    def solve(self, wanted: list[str], preferred: Iterable[Package]) -> list[dict[str, Any]]:
        while True:
            # uv keeps the versions of an existing output file where it can.
            (self.scratch / "pins.txt").write_text("\n".join(_pins(preferred)))
            (self.scratch / "pylock.toml").unlink(missing_ok=True)
            pins = re.findall(r"^\w\S*==\S+", self._compile(wanted, "pins.txt"), re.MULTILINE)
            packages: list[dict[str, Any]] = tomllib.loads(self._compile(wanted + pins, "pylock.toml"))["packages"]
            # Its wheels need a newer glibc. An older release with a wheel is better than a build on each host.
            gpu_incompatibility = {
                one["name"] for one in packages if not _best_wheel(one, self.ranks) and self._has_wheels(one)
            }
            if gpu_incompatibility <= self.only_wheels:
                return packages
            self.only_wheels |= gpu_incompatibility

    def lock(self, packages: Iterable[dict[str, Any]], known: Iterable[Package]) -> list[Package]:
        files = {package.file: package for package in known}
        return [
            files.get(_file_name(_best_wheel(package, self.ranks) or package["sdist"]))
            or _locked(package, self.ranks, self.sources)
            for package in packages
        ]


def resolve(name: str, recipe: Recipe, base: Lockfile | None) -> Lockfile:
    """What the recipe leaves free stays as `base` has it, since that set is known to work, and hosts may have it."""
    sources = Sources(**origins.sources({}))
    kept = base.with_extras(base.extras).pypi if base else []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        solver = _PypiSolver(recipe, sources, scratch)
        pypi = []
        if recipe.pypi:
            say("resolving the Python packages")
            pypi = solver.lock(solver.solve(recipe.pypi, kept), kept)
        extras = {}
        for key, extra in recipe.extras.items():
            say(f"resolving the packages for {key}")
            found = solver.lock(solver.solve([*recipe.pypi, *_pins(pypi), *extra.pypi], kept), [*kept, *pypi])
            extras[key] = Extra(imports=extra.imports, pypi=[package for package in found if package not in pypi])
        specs = [f"python={recipe.python}", *recipe.conda, *(["uv"] if pypi or extras else [])]
        if base and recipe.pins_from:
            say("resolving the conda packages")
            installer, conda = base.installer, _solve_conda(specs, recipe, sources, scratch, like=base.conda)
        elif base and _satisfies(base.conda, specs):
            installer, conda = base.installer, base.conda
        else:
            say("resolving the conda packages")
            installer = _solve_conda(["micromamba"], recipe, sources, scratch)[0]
            conda = _solve_conda(specs, recipe, sources, scratch)
        debs = debian.solve(recipe.debian, sources, scratch)
    facts = recipe.model_dump(include=set(StackSpec.model_fields))
    return Lockfile(**facts, name=name, installer=installer, conda=conda, debian=debs, pypi=pypi, extras=extras)


def _satisfies(packages: list[Package], specs: list[str]) -> bool:
    records = [
        rattler.PackageRecord(one.name, one.version, rattler.BuildString("0"), 0, one.subdir or "noarch")
        for one in packages
    ]
    try:
        return all(any(map(rattler.MatchSpec(spec).matches, records)) for spec in specs)
    except Exception:  # a bad spec, which the solver will explain
        return False


def write_lock(lock: Lockfile, folder: Path) -> Path:
    """One package a line, so that a diff shows what moved."""

    def text(value: Any, key: str, indent: str) -> str:
        inner = indent + " "
        if key in ("conda", "debian", "pypi") and value:
            return "[\n" + ",\n".join(inner + json.dumps(package) for package in value) + f"\n{indent}]"
        if key in ("", "extras", *lock.extras) and isinstance(value, dict) and value:
            entries = [f"{inner}{json.dumps(name)}: {text(item, name, inner)}" for name, item in value.items()]
            return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
        return json.dumps(value)

    path = folder / f"{lock.name}{SUFFIX}"
    left_out = {"name", "format", *(key for key in StackSpec.model_fields if getattr(lock, key) in (None, [], {}))}
    if not lock.bytecode:
        left_out.add("bytecode")
    if lock.oldest_format == 2:  # which has these even if they are empty
        left_out -= {"architectures", "imports"}
    left_out |= set() if lock.debian else {"debian"}
    version = 4 if lock.debian else lock.oldest_format
    fields = {"format": version} | lock.model_dump(exclude=left_out - {"kinds"}, exclude_none=True)
    write_text(path, text(fields, "", "") + "\n")
    return path
