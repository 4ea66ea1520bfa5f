"""The pyinfra command without its banners and tables, for the deploys that gpufleet's tasks start.

Warnings, errors, gpufleet's progress and a deploy's own messages stay as they are.
"""

import gpufleet.transport.gevent_patch  # noqa: F401, I001

import logging
import sys

from gpufleet.text import printable
from gpufleet.transport import compat


def _plain(record: logging.LogRecord) -> bool:
    text = printable(record.getMessage())
    if record.levelno != logging.INFO or not compat.is_pyinfras_own(record):
        if text.startswith("--> "):
            print(
                f"gpufleet: {text[4:].removeprefix('pyinfra error: ').removeprefix('pyinfra error in ')}",
                file=sys.stderr,
            )
        return not text.startswith("--> ")
    if text.startswith("--> Starting"):
        print(f"==> {text.partition('operation:')[2].strip()}", file=sys.stderr)
    elif text.endswith(" Success"):
        print(f"{text.removesuffix('Success')}changed", file=sys.stderr)
    return False


if __name__ == "__main__":
    logging.getLogger("pyinfra").addFilter(_plain)
    compat.run_pyinfra_command()
