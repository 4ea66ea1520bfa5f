"""Built wheels that the workspace keeps, for identical hosts that come later."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import delete, read_record, sha256_file, write_record, write_text
from gpufleet.agent.protocol.stacks import StoredFile

RECORD = "wheel.json"


class KeptWheels:
    def __init__(self, workspace: Path) -> None:
        self.folder = workspace / ".gpufleet-wheels"

    def get(self, key: str) -> tuple[Path, StoredFile] | None:
        """Return a kept wheel, unless it is missing or damaged."""
        with suppress(HostError, OSError, KeyError, TypeError):
            record = read_record(self.folder / key / RECORD) or {}
            path = self.folder / key / Path(record["file"]).name
            if sha256_file(path) == record["sha256"]:
                return path, {"file": path.name, "sha256": record["sha256"], "size": record["size"]}
        return None

    def add(self, key: str, file: StoredFile, fetch: Callable[[Path], None]) -> None:
        write_text(self.folder / ".gitignore", "*\n")
        draft = self.folder / key / f".part-{os.getpid()}"
        draft.parent.mkdir(exist_ok=True)
        try:
            fetch(draft)
            os.replace(draft, draft.with_name(Path(file["file"]).name))
        finally:
            delete(draft)
        write_record(draft.with_name(RECORD), dict(file))

    def invalidate(self, key: str) -> None:
        """Its empty folder keeps an identical host's copy, which may be as bad, from being taken in its place."""
        delete(self.folder / key)
        (self.folder / key).mkdir(parents=True)

    def is_invalidated(self, key: str) -> bool:
        return (self.folder / key).is_dir() and not any((self.folder / key).iterdir())
