"""Downloading a model from ModelScope: resumed where it broke off, and held against the hub's checksums."""

from __future__ import annotations

import os
import time
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.common import PROGRESS_SECONDS, human_size, mask_credentials, say
from ..core.disk import delete, sha256_file
from .modelscope import CHECK_ROUTE, Listing, Repository
from .store import ATTEMPTS, OWN_DISK

if TYPE_CHECKING:
    from ..protocol.stacks import Checksummed


class _Download:
    def __init__(self, repository: Repository, listing: Listing, names: list[str], folder: Path) -> None:
        self.repository, self.listing, self.folder = repository, listing, folder
        self.files = {path: listing.files[path] for path in names}
        self.parts = folder / ".cache"
        self.done, self.reported = 0, time.monotonic()

    def _report(self, received: int) -> None:
        if time.monotonic() - self.reported > PROGRESS_SECONDS:
            self.reported, total = time.monotonic(), sum(file.size for file in self.files.values())
            say(f"downloaded {human_size(self.done + received)} of {human_size(total)}")

    def _receive(self, path: str, part: Path) -> None:
        start, size = part.stat().st_size, self.files[path].size
        if start >= size:
            return
        response = self.repository.open(self.listing, path, f"{start}-" if start else "")
        with response, open(part, "ab" if response.status == 206 else "wb") as output:
            while output.tell() <= size and (block := response.read1(1 << 20)):
                output.write(block)
                self._report(output.tell())

    def _fetch(self, path: str) -> None:
        file, failures, furthest = self.files[path], 0, 0
        part = self.parts / file.sha256
        while failures < ATTEMPTS:
            time.sleep(failures)
            part.touch()
            reason, fix = "the connection broke off", f"Run it again: the download resumes. {CHECK_ROUTE}"
            try:
                self._receive(path, part)
            except (OSError, HTTPException) as error:
                if getattr(error, "errno", None) in OWN_DISK:
                    raise
                reason = mask_credentials(str(error))
            reached = part.stat().st_size
            if reached >= file.size:
                if sha256_file(part) == file.sha256:
                    (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(part, self.folder / path)
                    return
                delete(part)
                reason = "its checksum is not the one that the hub lists"
                fix = "Run it again. If that fails too, a mirror or a proxy changes the file."
            # A line that often breaks may take as many attempts as bring the file further.
            failures += not furthest < reached < file.size
            furthest = max(furthest, reached)
        raise self.repository.failure(f"{path}: {reason}", fix)

    def run(self) -> None:
        self.parts.mkdir(parents=True, exist_ok=True)
        for path, file in self.files.items():
            if not ((self.folder / path).is_file() and sha256_file(self.folder / path) == file.sha256):
                self._fetch(path)
            self.done += file.size
        delete(self.parts)


def download(repository: Repository, listing: Listing, names: list[str], folder: Path) -> dict[str, Checksummed]:
    """Fill `folder` with those files, and return them."""
    say(f"downloading {repository.name} from ModelScope")
    job = _Download(repository, listing, names, folder)
    job.run()
    return {path: {"size": file.size, "sha256": file.sha256} for path, file in job.files.items()}
