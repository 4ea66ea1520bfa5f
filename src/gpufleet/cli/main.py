"""The gpufleet command."""

import argparse
import gc
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.children import COMMAND_VARIABLE, INTERRUPTED
from gpufleet.cli.commands import COMMANDS, INVENTORY, Command, Option
from gpufleet.cli.loading import load
from gpufleet.errors import UsageError
from gpufleet.text import printable


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 10**6):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000000")
    return int(text)


def _minutes(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and (float(text) == 0 or 0.01 <= float(text) <= 1440)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither 0 nor a number from 0.01 to 1440")
    return float(text)


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and float(text) <= 86400):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
    return float(text)


def _share(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,6}|([0-9]{1,2}|100)%", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of hosts nor a share such as 25%")
    return text


KINDS: dict[str, Callable[[str], object]] = {
    "count": _positive,
    "port": _port,
    "minutes": _minutes,
    "seconds": _seconds,
    "share": _share,
}


def _add(parser: argparse.ArgumentParser, option: Option) -> None:
    flags = [f"-{option.short}", option.flag] if option.short else [option.flag]
    if option.several:
        parser.add_argument(option.name, nargs="*", help=option.help)
        parser.add_argument(f"--{option.name}", dest="further", action="append", default=[], help=argparse.SUPPRESS)
    elif option.positional:
        parser.add_argument(option.name, help=option.help)
    elif option.default is False:
        parser.add_argument(*flags, action="store_true", help=option.help)
    else:
        parser.add_argument(
            *flags,
            default=option.default,
            type=KINDS[option.kind] if option.kind else _positive if isinstance(option.default, int) else str,
            choices=option.choices,
            help=option.help + (" (default: %(default)s)" if option.default else ""),
        )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpufleet", description="Take GPU hosts from bare to serving, and prove it.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = commands.add_parser(command.name, help=command.help, description=command.help, allow_abbrev=False)
        subparser.set_defaults(command=command)
        for option in command.options:
            _add(subparser, option)
    return parser


def _run(command: Command, options: dict[str, Any]) -> int:
    for option in (option for option in command.options if option.several):
        options[option.name] += options.pop("further")
    if INVENTORY in command.options:  # the others change no host
        os.environ[COMMAND_VARIABLE] = command.name
    reads_inventory = INVENTORY in command.options and options.get("host", True) is not None  # diagnose: with --host
    try:
        return int(load(command, reads_inventory)(**options))
    except UsageError as error:
        print(f"gpufleet: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (HostError, OSError) as error:
        print(printable(f"gpufleet: {error}"), file=sys.stderr)
        return 1
    finally:
        if leases := sys.modules.get("gpufleet.transport.leases"):  # not imported here, which would slow every start
            leases.release()


def main() -> None:
    options = vars(make_parser().parse_args())
    try:
        sys.exit(_run(options.pop("command"), options))
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("gpufleet: interrupted", file=sys.stderr)
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # or Python would search every snapshot for garbage as it exits
