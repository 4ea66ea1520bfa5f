"""Imports follow the flow of data, as docs/architecture.md draws it."""

import ast

from tests.support import ROOT

# Each may import only from earlier lines.
LAYERS = """\
agent errors resources children graphs text yaml_limits
settings diagnosis
snapshot stacks
services
fleet
plan transport
ansible
inventory validation rollout
operations report
cli
tasks __main__
"""
LEVELS = {name: level for level, line in enumerate(LAYERS.splitlines()) for name in line.split()}
SOURCE = ROOT / "src/gpufleet"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{base}{alias.name}" for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("gpufleet."))


def test_no_import_runs_against_the_flow():
    against = [
        f"{path.relative_to(SOURCE)} imports {part}"
        for path in SOURCE.rglob("*.py")
        for own in [path.relative_to(SOURCE).parts[0].removesuffix(".py")]
        for part in imported_parts(path)
        if part != own and LEVELS[part] >= LEVELS[own]
    ]
    assert not against


def test_checks_cannot_reach_a_host():
    used = {part for path in (ROOT / "checks").glob("*.py") for part in imported_parts(path)}
    assert "validation" in used
    assert not used & {"transport", "rollout", "operations", "report", "cli"}
