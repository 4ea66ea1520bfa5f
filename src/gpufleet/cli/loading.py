"""Importing a command, which is a large part of the time that it takes."""

import gc
from collections.abc import Callable
from importlib import import_module

from gpufleet.cli.commands import Command


def load(command: Command, reaches_hosts: bool) -> Callable[..., int]:
    gc.disable()  # imports leave no garbage to look for
    if reaches_hosts:
        import_module("gpufleet.transport.gevent_patch")
    name = command.name.replace("-", "_")
    function: Callable[..., int] = getattr(import_module(f"gpufleet.cli.{name}"), name)
    gc.freeze()
    gc.enable()
    return function
