"""Where the built-in checks, stacks and workspace files are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries copies; in a clone they are the top-level folders.
BUNDLED = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parents[1]


def builtin_and_own(workspace: Path, folder: str) -> list[Path]:
    """The built-in folder of that name, then the workspace's. In a clone they are one."""
    return list(dict.fromkeys([BUNDLED / folder, workspace.resolve() / folder]))
