"""Imports packages and loads DeepSpeed's prebuilt ops, in the environment under test."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Callable


def _load_op(name: str) -> None:
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    builder = ALL_OPS[name]
    # Import it first: load() alone would compile an op that is missing.
    importlib.import_module(builder.absolute_name())
    builder.load(verbose=False)


def _errors(attempt: Callable[[str], object], names: list[str]) -> dict[str, str]:
    errors = {}
    for name in names:
        try:
            attempt(name)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


def main(imports: list[str], ops: list[str]) -> dict[str, dict[str, str]]:
    gc.disable()  # imports leave no garbage to look for
    # FastChat's modules take over the standard streams when they are imported.
    streams = sys.stdout, sys.stderr
    result = {"imports": _errors(importlib.import_module, imports), "ops": _errors(_load_op, ops)}
    sys.stdout, sys.stderr = streams
    return result
