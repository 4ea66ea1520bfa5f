"""The error that names a cause and a fix."""

from __future__ import annotations


class HostError(Exception):
    """A host has a fault or cannot take what was asked: exit status 1."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}\nfix: {fix}" if fix else message)
        self.message = message
        self.fix = fix
