"""init: write a workspace."""

import os
import secrets
import shutil
from pathlib import Path

from gpufleet.errors import UsageError
from gpufleet.fleet.identity import ID_FILE
from gpufleet.resources import BUNDLED

WORKSPACE_FILES = ("config.py", "tasks.py", "deploys/*.py", "inventory/*.py", "models/*.py", "monitoring/*.yml")
ID_NOTE = "# Hosts know this workspace, and its clones, by this id. Commit it.\n"
GITIGNORE = "/.gpufleet/\n/.gpufleet-counters.json\n/.gpufleet-watch/\n/bundle/\n__pycache__/\n"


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
    if not os.path.lexists(target / ID_FILE):
        (target / ID_FILE).write_text(f"{ID_NOTE}{secrets.token_hex(8)}\n")
    if not (target / ".gitignore").exists():
        (target / ".gitignore").write_text(GITIGNORE)
    print(
        f"Wrote a workspace in {target}. In there, edit inventory/gpu.py and run `invoke plan`, or try `invoke demo`."
    )
    return 0
