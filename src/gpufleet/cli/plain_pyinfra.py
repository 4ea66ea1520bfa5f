"""The pyinfra command without its banners and tables, for the deploys that gpufleet's tasks start.

Warnings, errors, gpufleet's progress and a deploy's own messages stay as they are.
"""

import gpufleet.transport.gevent_patch  # noqa: F401, I001

import logging
import sys

from gpufleet.text import printable
from gpufleet.transport import compat


def _reworded(text: str, level: int) -> str | None:
    """One of pyinfra's own lines. Empty for one that is left out, and None for one that stays."""
    if text.startswith("--> Starting"):
        return f"==> {text.partition('operation:')[2].strip()}"
    if level == logging.INFO:
        return f"{text.removesuffix('Success')}changed" if text.endswith(" Success") else ""
    if text.endswith("No hosts remaining!"):
        return "gpufleet: the deploy has stopped, since every host has failed"
    if text.endswith("Error: executed 0 commands"):  # the cause has just been shown
        return ""
    return f"gpufleet: {text.removeprefix('--> ')}" if text.startswith("--> ") else None


def _plain(record: logging.LogRecord) -> bool:
    text = _reworded(printable(record.getMessage()), record.levelno) if compat.is_pyinfras_own(record) else None
    if text:
        print(text, file=sys.stderr)
    return text is None


if __name__ == "__main__":
    logging.getLogger("pyinfra").addFilter(_plain)
    compat.run_pyinfra_command()
