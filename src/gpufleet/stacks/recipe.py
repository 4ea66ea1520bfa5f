"""A stack's recipe, NAME.toml, which may derive from another."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gpufleet.errors import UsageError, suggest
from gpufleet.resources import BUNDLED, builtin_and_own
from gpufleet.stacks.lock import StackSpec, describe_errors


def _released(text: str) -> str:
    try:
        if not Requirement(text).url:
            return text
    except InvalidRequirement:
        pass
    raise ValueError("name a package of the index, such as einops or transformers==4.55.4, with no URL or option")


Wanted = Annotated[str, AfterValidator(_released)]


class ExtraRecipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    imports: list[str]
    pypi: list[Wanted]


class Recipe(StackSpec):
    base: str | None = None
    pins_from: str | None = None
    conda: list[str] = []
    debian: dict[Annotated[str, Field(pattern="^[a-z]+$")], list[str]] = {}
    pypi: list[Wanted] = []
    excluded: list[Wanted] = []
    extras: dict[str, ExtraRecipe] = {}


def package_name(spec: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", spec.strip())[0])


def find_recipes(workspace: Path) -> dict[str, Path]:
    return {
        path.stem: path for folder in builtin_and_own(workspace, "stacks") for path in sorted(folder.glob("*.toml"))
    }


def _derive(base: dict[str, Any], own: dict[str, Any], replaces: bool) -> dict[str, Any]:
    """Lists of names and extras add to the base's, and a package named again takes the new pin. Other keys replace."""
    merged = base | {"automatic": replaces and base.get("automatic", False), "pins_from": None} | own
    for key in ("conda", "pypi", "excluded", "imports", "programs"):
        if isinstance(own.get(key), list):
            name = str if key in ("imports", "programs") else package_name
            merged[key] = list({name(str(spec)): spec for spec in [*base.get(key, []), *own[key]]}.values())
    if isinstance(own.get("extras"), dict):
        merged["extras"] = base.get("extras", {}) | own["extras"]
    return merged


def _fields(text: str, path: Path, recipes: Mapping[str, Path], seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    try:
        own = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}") from None
    if "base" not in own:
        return own
    name = str(own["base"])
    # A workspace may derive its own cu130 from the built-in one.
    base = BUNDLED / "stacks" / path.name if name == path.stem else recipes.get(name)
    if base is None or not base.is_file():
        raise UsageError(
            f"{path}: base: there is no recipe {name!r}\n  fix: {suggest(name, set(recipes) - {path.stem})}"
        )
    if base in (*seen, path):
        raise UsageError(f"{path}: base: {name} derives from itself\n  fix: Name a built-in stack.")
    return _derive(_fields(recipe_text(base), base, recipes, (*seen, path)), own, name == path.stem)


def recipe_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{path} is not TOML in UTF-8\n  fix: Save it as UTF-8.") from None


def parse_recipe(text: str, path: Path, recipes: Mapping[str, Path]) -> Recipe:
    try:
        return Recipe.model_validate(_fields(text, path, recipes))
    except ValidationError as error:
        raise UsageError(describe_errors(path, error)) from None


def derived_text(name: str, base: str, packages: list[str]) -> str:
    return (
        f"# After an edit, run: invoke lock --stack {name}\n"
        f"base = {json.dumps(base)}\n"
        "# More packages, and other pins for those of the base.\n"
        f"pypi = {json.dumps(packages)}\n"
    )
