"""What a workspace's deploy does besides gpufleet's steps. It is read and not run, which could change a host."""

import ast
import sys
from contextlib import suppress
from pathlib import Path

DEPLOY = "deploys/serve.py"
# They only tell, or only declare.
HARMLESS = (
    "gpufleet",
    "pyinfra.facts",
    "pyinfra.api",
    *(f"pyinfra.{name}" for name in ("host", "inventory", "logger")),
)


def _imported(tree: ast.AST) -> dict[str, str]:
    """The full name behind each name that it imports."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
        elif isinstance(node, ast.Import):
            tops = {one: one.name.partition(".")[0] for one in node.names}
            names |= {one.asname or top: one.name if one.asname else top for one, top in tops.items()}
    return names


def own_operations(deploy: Path) -> list[str]:
    """Each call into pyinfra's operations or the user's own modules, with its line."""
    with suppress(OSError, SyntaxError, ValueError):  # a deploy reports that
        tree = ast.parse(deploy.read_bytes())
        imported, found = _imported(tree), []
        for call in sorted((one for one in ast.walk(tree) if isinstance(one, ast.Call)), key=lambda one: one.lineno):
            first, dot, rest = (called := ast.unparse(call.func)).partition(".")
            full = f"{imported.get(first, 'builtins')}{dot}{rest}"
            if full.partition(".")[0] not in sys.stdlib_module_names and not full.startswith(HARMLESS):
                found.append(f"{called} (line {call.lineno})")
        return found
    return []
