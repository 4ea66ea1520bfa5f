"""demo."""

import os
import shlex
import sys
from pathlib import Path

from gpufleet.agent.core.drift import PROXY_VARIABLES
from gpufleet.cli.commands import DEFAULT_INVENTORY
from gpufleet.cli.context import Context
from gpufleet.cli.deploy import deploy_and_validate
from gpufleet.cli.plan import show_plan
from gpufleet.fleet.host import LOCAL


def demo(inventory: str) -> int:
    context = Context(inventory, local_only=True)
    if status := show_plan(context) or deploy_and_validate(context):
        return status

    script = context.workspace / "run"
    program = [str(script if script.is_file() else Path(sys.executable).with_name("gpufleet"))]
    chosen = [] if inventory == DEFAULT_INVENTORY else ["--inventory", inventory]
    limit = ["--limit", LOCAL] if len(context.fleet.hosts) > 1 else []
    curl = ["curl", "--noproxy", "'*'"] if any(name in os.environ for name in PROXY_VARIABLES) else ["curl"]
    for service in context.plan()[0][LOCAL].services:
        if example := service.spec.example(service, shlex.join([*program, "key", *chosen, *limit])):
            print(f"\n{example[0]}:\n  {' '.join([*curl, *example[1]])}")
    print(f"\nStop it all:\n  {shlex.join([*program, 'down', *chosen])}")
    return 0
