"""init, lock and test."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from gpufleet.errors import UsageError, suggest
from gpufleet.resources import BUNDLED, builtin_and_own

WORKSPACE_FILES = ("config.py", "tasks.py", "deploys/*.py", "inventory/*.py", "models/*.py")
GITIGNORE = "/.gpufleet/\n/bundle/\n__pycache__/\n"


def init(directory: str) -> int:
    target = Path(directory)
    names = [path.relative_to(BUNDLED) for pattern in WORKSPACE_FILES for path in sorted(BUNDLED.glob(pattern))]
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is not a folder")
    if clashes := [str(name) for name in names if os.path.lexists(target / name)]:
        raise UsageError(
            f"{target} has {', '.join(clashes)} already; nothing was written\n  fix: Choose another folder."
        )
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(BUNDLED / name, target / name)
    (target / "checks").mkdir(exist_ok=True)
    if not (target / ".gitignore").exists():
        (target / ".gitignore").write_text(GITIGNORE)
    print(
        f"Wrote a workspace in {target}. In there, edit inventory/gpu.py and run `invoke plan`, or try `invoke demo`."
    )
    return 0


def lock(stack: str | None) -> int:
    from gpufleet.stacks.resolve import read_recipe, resolve, write_lock

    workspace = Path.cwd()
    recipes = {
        path.stem: path for folder in builtin_and_own(workspace, "stacks") for path in sorted(folder.glob("*.toml"))
    }
    if stack is not None and stack not in recipes:
        raise UsageError(f"there is no recipe stacks/{stack}.toml\n  fix: {suggest(stack, recipes)}")
    for name in [stack] if stack else recipes:
        resolved = resolve(name, read_recipe(recipes[name]))
        path = write_lock(resolved, workspace / "stacks")
        print(f"Wrote {path.relative_to(workspace)}: {len(resolved.packages)} packages.")
    return 0


def test(quick: bool, slow: bool) -> int:
    if not (BUNDLED / "tests").is_dir() or find_spec("pytest") is None:
        raise UsageError("the tests come with a clone of gpufleet\n  fix: Run ./run test there.")
    os.chdir(BUNDLED)
    options = (["-m", "not lab and not stack"] if quick else []) + (["--slow"] if slow else [])
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options])
