"""lock: resolve recipes into locks, or derive a new stack."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from gpufleet.agent.core.common import HostError, human_size
from gpufleet.agent.core.disk import write_text
from gpufleet.errors import UsageError, suggest
from gpufleet.resources import BUNDLED
from gpufleet.services import KINDS
from gpufleet.stacks.agreement import cautions, disagreements
from gpufleet.stacks.cataloguing import add_catalogue
from gpufleet.stacks.lock import NAME_PATTERN, SUFFIX, Lockfile, load_locks, read_lock
from gpufleet.stacks.recipe import Recipe, derived_text, find_recipes, parse_recipe, recipe_text
from gpufleet.stacks.resolve import resolve, write_lock


def _lock_to_follow(path: Path, recipe: Recipe, workspace: Path) -> Lockfile | None:
    """The lock whose versions the recipe keeps where it can."""
    name = recipe.pins_from or recipe.base
    folders = [BUNDLED] if name == path.stem else [workspace, BUNDLED]
    paths = [folder / "stacks" / f"{name}{SUFFIX}" for folder in folders if name]
    found = next((read_lock(one) for one in paths if one.is_file()), None)
    if recipe.pins_from and found is None:
        raise UsageError(
            f"{path}: pins_from: there is no lock {name!r}\n  fix: {suggest(name or '', load_locks(workspace))}"
        )
    return found


def _write_lock(path: Path, text: str, recipes: Mapping[str, Path], workspace: Path) -> None:
    name, recipe = path.stem, parse_recipe(text, path, recipes)
    resolved = resolve(name, recipe, _lock_to_follow(path, recipe, workspace))
    if faults := list(disagreements(resolved)):
        raise HostError("\n".join([f"{name} would not work, so nothing was written", *map(str, faults)]))
    for caution in cautions(resolved):
        print(f"warning: {caution}", file=sys.stderr)
    known = [kind.kind for kind in KINDS]
    for kind in (kind for kind in resolved.runnable_kinds if kind not in known):
        print(f"warning: kinds: gpufleet has no kind {kind!r}. {suggest(kind, known)}", file=sys.stderr)
    written = write_lock(resolved, workspace / "stacks").relative_to(workspace)
    parts = {
        "torch": resolved.version_of("torch"),
        "CUDA": resolved.cuda,
        "DeepSpeed": resolved.version_of("deepspeed"),
    }
    pins = [f"{part} {version}" for part, version in parts.items() if version]
    agree = f"; {', '.join(pins[:-1])} and {pins[-1]} agree" if pins[1:] else ""
    size = human_size(sum(package.size for package in resolved.packages))
    print(f"Wrote {written}: {len(resolved.packages)} packages, {size}{agree}.")
    try:
        if catalogue := add_catalogue(resolved, workspace):
            print(f"Wrote {catalogue.relative_to(workspace)}: the models that this transformers knows.")
    except HostError as failure:
        print(f"warning: plan will not know which models {name} can load: {failure}", file=sys.stderr)


def _derive(name: str | None, base: str | None, add: str | None, recipes: Mapping[str, Path], workspace: Path) -> None:
    if not name or not base or not re.fullmatch(NAME_PATTERN, name) or name == "auto":
        fix = "invoke lock --stack mine --base cu130 --add 'einops transformers==4.55.4'"
        raise UsageError(f"a new stack needs a base, and a name of letters, digits and _.-\n  fix: {fix}")
    path = workspace / "stacks" / f"{name}.toml"
    text = derived_text(name, base, (add or "").split())
    if path.exists() and recipe_text(path) != text:
        raise UsageError(f"stacks/{name}.toml exists already\n  fix: Edit it, then: invoke lock --stack {name}")
    _write_lock(path, text, recipes, workspace)
    write_text(path, text)
    print(f'Wrote stacks/{name}.toml. Give hosts or services "stack": "{name}".')


def lock(stack: str | None, base: str | None, add: str | None) -> int:
    workspace = Path.cwd()
    recipes = find_recipes(workspace)
    if base or add:
        _derive(stack, base, add, recipes, workspace)
        return 0
    if stack is not None and stack not in recipes:
        fix = f"{suggest(stack, recipes)} To derive a new stack, add --base."
        raise UsageError(f"there is no recipe stacks/{stack}.toml\n  fix: {fix}")
    for name in [stack] if stack else recipes:
        _write_lock(recipes[name], recipe_text(recipes[name]), recipes, workspace)
    return 0
