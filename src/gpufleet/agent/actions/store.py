"""Files kept by checksum: downloaded on a host or into a bundle, or uploaded from the control machine."""

from __future__ import annotations

import errno
import hashlib
import html
import http.client
import os
import re
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence
from urllib.parse import unquote, urljoin, urlsplit

from ..core.common import HostError, human_size, mask_credentials, say
from ..core.disk import delete, sha256_file
from ..core.layout import Layout, stored
from .claim import changing
from .sources import Sources

if TYPE_CHECKING:
    from ..protocol.stacks import Package, StoredFile

ATTEMPTS = 3
# Errors that no other attempt at a download would mend.
OWN_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def path_in(store: Path, file: StoredFile) -> Path:
    return stored(store, file["sha256"], file["file"])


def _intact(store: Path, file: StoredFile) -> bool:
    path = path_in(store, file)
    return path.is_file() and sha256_file(path) == file["sha256"]


def _locations(file: Package, sources: Sources) -> Iterator[str]:
    if file["file"].endswith(".deb"):
        archive, _, folder = (file["subdir"] or "").partition("/")
        yield sources.in_debian(archive, f"{folder}/{file['file']}")
        return
    if file.get("subdir"):
        yield f"{sources.channel}/{file['subdir']}/{file['file']}"
        return
    problem = None
    for index in sources.indexes:
        page = f"{index.rstrip('/')}/{file['name']}/"
        try:
            with sources.open(page + "index.html" if page.startswith("file:") else page) as response:
                base, text = response.geturl(), response.read().decode(errors="replace")
        except OSError as error:
            problem = problem or error
            continue
        # A page may have ten thousand links, and taking each apart would outlast the download.
        version = re.split(r"[^\w.]", file.get("version", ""))[0]
        for link in (link for link in re.findall(r"""href\s*=\s*["']([^"']+)""", text) if version in link):
            url = urljoin(base, html.unescape(link)).partition("#")[0]
            if unquote(urlsplit(url).path.rpartition("/")[2]) == file["file"]:
                yield url
    if problem:
        raise problem


class _Download:
    def __init__(self, store: Path, sources: Sources) -> None:
        self.store = store
        self.sources = sources
        self.received: dict[str, int] = {}
        self.abandoned = False

    def fetch(self, file: Package) -> None:
        reason = "it is not listed"
        for attempt in range(ATTEMPTS):
            time.sleep(attempt)
            try:
                url = next(_locations(file, self.sources), None)
                if url is None:
                    break
                if self._save(url, file) or self.abandoned:
                    return
                reason = "its checksum is not the lock's"
            except (OSError, http.client.HTTPException) as error:
                if getattr(error, "errno", None) in OWN_DISK:
                    raise
                reason = str(error)
        origin = self.sources.channel if file.get("subdir") else self.sources.index
        fix = (
            "Check the index and proxy settings (`download_env`). For a host without internet, "
            "run `invoke bundle` and set `bundle`."
        )
        if file["file"].endswith(".deb"):
            origin = " or ".join(self.sources.debian_mirrors((file["subdir"] or "").partition("/")[0]))
            fix += " If Debian has replaced it with an update, run `invoke lock --stack NAME` for its stack."
        raise HostError(mask_credentials(f"cannot download {file['file']} from {origin}: {reason}"), fix)

    def _save(self, url: str, file: Package) -> bool:
        target = path_in(self.store, file)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(".part")
        digest = hashlib.sha256()
        try:
            with self.sources.open(url) as response, open(draft, "wb") as output:
                for block in iter(lambda: response.read(1 << 20), b""):
                    if self.abandoned or output.tell() > file["size"]:
                        return False
                    digest.update(block)
                    output.write(block)
                    self.received[file["file"]] = output.tell()
            if digest.hexdigest() != file["sha256"]:
                return False
            os.replace(draft, target)
            return True
        finally:
            delete(draft)


def download(store: Path, files: list[Package], sources: Sources) -> None:
    """Bring the locked packages that `store` lacks, or holds damaged."""
    absent = sorted((file for file in files if not _intact(store, file)), key=lambda file: -file["size"])
    if not absent:
        return
    total = human_size(sum(file["size"] for file in absent))
    say(f"downloading {len(absent)} packages, {total}")
    job = _Download(store, sources)
    pool = ThreadPoolExecutor(6)
    pending = {pool.submit(job.fetch, file) for file in absent}
    try:
        while pending:
            done, pending = wait(pending, timeout=10, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            say(f"downloaded {human_size(sum(job.received.copy().values()))} of {total}")
    finally:
        job.abandoned = True
        for future in pending:
            future.cancel()
        pool.shutdown(wait=False)


def expect(layout: Layout, files: Sequence[StoredFile], uid: int) -> list[str]:
    """Open the incoming folder to the login user. Return the checksums of the files that it must upload."""
    with changing(layout):
        layout.incoming.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(layout.incoming, uid, -1)
        return [file["sha256"] for file in files if not _intact(layout.files, file) and not _admit(layout, file)]


def receive(layout: Layout, files: Sequence[StoredFile]) -> None:
    """Verify the uploaded files and take them into the cache."""
    with changing(layout):
        damaged = [str(file.get("path") or file["file"]) for file in files if not _admit(layout, file)]
    if damaged:
        raise HostError(
            f"wrong checksum, so not installed: {', '.join(damaged)}",
            "Run `invoke bundle`, which replaces damaged files, and deploy again.",
        )


def _admit(layout: Layout, file: StoredFile) -> bool:
    upload = layout.incoming / file["sha256"]
    if upload.is_symlink() or not upload.is_file() or sha256_file(upload) != file["sha256"]:
        delete(upload)
        return False
    os.chown(upload, os.geteuid(), os.getegid())
    upload.chmod(0o644)
    path_in(layout.files, file).parent.mkdir(parents=True, exist_ok=True)
    os.replace(upload, path_in(layout.files, file))
    return True
