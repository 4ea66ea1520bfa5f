"""Where packages come from when the user has set nothing else."""

import sys
from collections.abc import Mapping
from functools import cache

from gpufleet.agent.core.common import run
from gpufleet.agent.protocol.stacks import SourceSettings


@cache
def _defaults() -> dict[str, str]:
    """Ask uv and rattler, which own these addresses."""
    from rattler import Channel
    from uv import find_uv_bin

    options = ["--emit-index-url", "--no-config", "--no-cache", "--offline", "--python", sys.executable]
    output = run([find_uv_bin(), "pip", "compile", "-", "--no-header", *options], 60, env={})
    return {"index": output.partition("--index-url ")[2].split()[0], "channel": Channel("conda-forge").base_url}


def sources(env: Mapping[str, str]) -> SourceSettings:
    """Return the public index and channel, with the variables that may override them."""
    return {"index": _defaults()["index"], "channel": _defaults()["channel"], "env": dict(env)}
