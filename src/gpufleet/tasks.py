"""The invoke tasks.

Each runs the gpufleet command in a process of its own. That command patches its process for gevent, which would
break `c.run` in a site's other tasks.
"""

import inspect
import shlex
import sys
from typing import Any

from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import Task

from gpufleet.children import call
from gpufleet.cli.commands import COMMANDS, Command


def _words(command: Command, values: dict[str, Any]) -> list[str]:
    words = [command.name]
    for option in sorted(command.options, key=lambda option: option.positional):
        value = values.get(option.name)
        if option.several:
            words += [f"--{option.name}={one}" for one in value or []]
        elif option.positional:
            words += ["--", str(value)]
        elif value is not None and value is not False:
            words.append(option.flag if option.default is False else f"{option.flag}={value}")
    return words


def _task(command: Command) -> Task[Any]:
    def body(context: Context, **values: Any) -> None:
        words = _words(command, values)
        if context.config.run.dry and not command.read_only:
            print(f"would run: gpufleet {shlex.join(words)}")
        elif status := call([sys.executable, "-m", "gpufleet", *words]):
            raise Exit(code=status)

    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    # Numbers pass as text: invoke would convert them, and show a traceback for a bad one.
    defaults = {
        option.name: required if option.positional else False if option.default is False else None
        for option in command.options
    }
    parameters = [
        inspect.Parameter(name, kind, default=default) for name, default in {"context": required, **defaults}.items()
    ]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    body.__doc__, body.__name__ = command.help, command.name
    helps = {
        option.name: option.help + (f" (default: {option.default})" if option.default else "")
        for option in command.options
    }
    return Task(
        body, help=helps, iterable=[option.name for option in command.options if option.several], auto_shortflags=False
    )


namespace = Collection(*map(_task, COMMANDS))
