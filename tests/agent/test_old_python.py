"""The agent runs on a host's own Python, from 3.8. ruff holds its syntax to that, and this its use of the library."""

import ast

import pytest
import vermin

from tests.support import ROOT

AGENT = ROOT / "src/gpufleet/agent"
# vermin follows imports, but knows no variable's type. These are the later methods of str, bytes, int, float,
# exceptions and Path.
LATER_METHODS = {
    *("removeprefix", "removesuffix", "bit_count", "add_note"),
    *("is_relative_to", "with_stem", "readlink", "hardlink_to", "walk", "is_junction", "with_segments", "full_match"),
}
GENERIC = {"dict", "frozenset", "list", "set", "tuple", "type"}


def evaluated(node):
    """All nodes but those of annotations, which `from __future__ import annotations` leaves as text."""
    yield node
    for child in ast.iter_child_nodes(node):
        if child not in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            yield from evaluated(child)


def too_new(source):
    code = list(evaluated(ast.parse(source)))
    nodes = [node for node in code if isinstance(node, ast.Attribute)]
    found = [one.attr for one in nodes if one.attr in LATER_METHODS and getattr(one.value, "id", "") != "os"]
    found += [ast.unparse(one) for one in code if isinstance(one, ast.Subscript) and ast.unparse(one.value) in GENERIC]
    config = vermin.Config()
    config.set_verbose(3)
    seen = vermin.visit(source, config)
    needed = seen.minimum_versions()[1]
    return found + [seen.output_text()] * bool(needed and needed > (3, 8))


def test_the_agent_needs_nothing_newer():
    files = [path for path in AGENT.rglob("*.py") if path.parent.name != "protocol"]
    assert {str(path.relative_to(AGENT)): found for path in files if (found := too_new(path.read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "def unit(line): return line.strip().removeprefix('gpufleet-')",
        "def target(layout): return layout.current.readlink()",
        "from functools import cache",
        "import itertools\nitertools.pairwise([])",
        "zip([], [], strict=True)",
        "Names = list[str]",
        "merged = {'a': 1} | {'b': 2}",
    ],
)
def test_what_is_newer_is_seen(source):
    assert too_new(source)
