"""Trying the Python code that a model brings."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..probe.runtime import run_as_service
from .compute import only

if TYPE_CHECKING:
    from ..protocol.results import Interpreter, OwnCode


def rehearse(
    runtime: Interpreter, folder: str, auto_class: str, generates: bool, env: dict[str, str], timeout: float
) -> OwnCode:
    """It gets no GPU, since the service that it is to replace still runs there."""
    arguments = {"folder": folder, "auto_class": auto_class, "generates": generates}
    return cast("OwnCode", run_as_service(runtime, "own_code", arguments, timeout, {**env, **only([])}))
