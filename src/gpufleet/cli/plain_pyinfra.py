"""The pyinfra command without its banners and tables, for the deploys that gpufleet's tasks start.

Warnings, errors, gpufleet's progress and a deploy's own messages stay as they are.
"""

import gpufleet.transport.gevent_patch  # noqa: F401, I001

import logging

import click

from gpufleet.transport import compat


def _plain(record: logging.LogRecord) -> bool:
    text = click.unstyle(record.getMessage())
    if record.levelno != logging.INFO or not compat.is_pyinfras_own(record):
        if text.startswith("--> "):
            click.echo(
                f"gpufleet: {text[4:].removeprefix('pyinfra error: ').removeprefix('pyinfra error in ')}", err=True
            )
        return not text.startswith("--> ")
    if text.startswith("--> Starting"):
        click.echo(f"==> {text.partition('operation:')[2].strip()}", err=True)
    elif text.endswith(" Success"):
        click.echo(f"{text.removesuffix('Success')}changed", err=True)
    return False


if __name__ == "__main__":
    logging.getLogger("pyinfra").addFilter(_plain)
    compat.run_pyinfra_command()
