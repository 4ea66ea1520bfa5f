"""The command that makes a stack with packages that another lacks, as a fix tells it."""

import re
from collections.abc import Iterable

from gpufleet.agent.core.disk import digest_of
from gpufleet.stacks.lock import Lockfile

LONGEST_NAME = 48


def derived_name(lock: Lockfile, packages: Iterable[str]) -> str:
    """The same for the same need, so that services which lack the same packages share one stack."""
    words = [word for package in sorted(packages) for word in re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", package.lower())]
    name = "-".join([lock.name, *words])
    return name if len(name) <= LONGEST_NAME else f"{lock.name[:24]}-{words[0][:16]}-{digest_of(name)[:6]}"


def lock_line(lock: Lockfile, packages: Iterable[str]) -> str:
    """`packages` are requirements with no space, marker or URL, such as einops or transformers==4.43.4."""
    added = sorted(set(packages))
    name = derived_name(lock, added)
    return f'Run `invoke lock --stack {name} --base {lock.name} --add "{" ".join(added)}"`, and set "stack": "{name}".'
