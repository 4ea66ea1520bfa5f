"""What tells one inventory from another, in every clone of its workspace."""

import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpufleet.agent.core.disk import digest_of, text_or_empty

ID_FILE = "gpufleet-id"


def git(workspace: Path, *arguments: str) -> list[str]:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["git", *arguments], cwd=workspace, capture_output=True, text=True, timeout=10
        ).stdout.split()
    return []


def _origins(workspace: Path) -> Iterator[object]:
    yield [socket.gethostname(), str(workspace.resolve())]
    for place in git(workspace, "rev-parse", "--show-prefix") or [""]:
        yield from ([commit, place] for commit in git(workspace, "rev-list", "--max-parents=0", "HEAD", "--"))
        # A shallow clone has another first commit. The URL's end is the same over SSH and HTTPS.
        for url in git(workspace, "config", "remote.origin.url"):
            yield [re.split("[/:]", url.removesuffix(".git"))[-2:], place]


@cache
def workspace_ids(workspace: Path) -> list[str]:
    """`init` writes one. There may be several, one a line, where workspaces were merged."""
    lines = (line.strip("\ufeff \t") for line in text_or_empty(workspace / ID_FILE).splitlines())
    return [line for line in lines if re.fullmatch("[0-9a-f]{8,64}", line)]


@cache
def origins(workspace: Path) -> list[str]:
    """Where it is, and the repository that it is from, for want of an id. As digests, since hosts keep them."""
    return sorted(map(digest_of, _origins(workspace)))
