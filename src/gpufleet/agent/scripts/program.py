"""Runs a program of the stack, and tells how it ended."""

from __future__ import annotations

import subprocess


def main(command: list[str]) -> dict[str, object]:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return {"status": done.returncode, "output": done.stdout.decode(errors="replace")[-8000:]}
