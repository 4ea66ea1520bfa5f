"""deploy."""

import os
import sys
from pathlib import Path

from gpufleet.children import INTERRUPTED, call
from gpufleet.cli.context import Context
from gpufleet.cli.deploy_file import DEPLOY
from gpufleet.cli.validate import show_validation
from gpufleet.errors import UsageError
from gpufleet.inventory import for_pyinfra
from gpufleet.transport import leases
from gpufleet.transport.identity import TOKEN, TOKEN_VARIABLE

PYINFRA = "gpufleet.cli.plain_pyinfra"


def run_deploy(context: Context, deploy: Path, limit: list[str], diff: bool = False) -> int:
    options = [f"--limit={pattern.strip()}" for pattern in limit] + ["--diff"] * diff
    with for_pyinfra(context.inventory) as inventory:
        command = [sys.executable, "-m", PYINFRA, "-y", *options, os.path.abspath(inventory), str(deploy)]
        status = call(
            command, os.environ | {"PYINFRA_PROGRESS": "off"} | ({TOKEN_VARIABLE: TOKEN} if leases.any_held() else {})
        )
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    return status if status in (0, 2) else 1


def own_deploy() -> Path:
    if not Path(DEPLOY).is_file():
        raise UsageError(
            f"there is no {DEPLOY} here\n  fix: Run it in a workspace, or make one with `gpufleet init DIR`."
        )
    return Path(DEPLOY)


def deploy_and_validate(context: Context, diff: bool = False) -> int:
    if status := run_deploy(context, own_deploy(), context.limit.split(",") if context.limit else [], diff):
        return status
    print(flush=True)
    return show_validation(context, with_urls=True)


def deploy(inventory: str, limit: str | None, diff: bool = False) -> int:
    return deploy_and_validate(Context(inventory, limit), diff)
