"""ModelScope's API: the files of a revision, and their bytes.

Its own client is not used. That asks a cloud address for the machine's region, and cannot read a file's beginning.
"""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from http.client import HTTPException
from typing import Any, Callable, Iterator, Mapping, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlencode
from urllib.request import Request, urlopen

from ..core.common import HostError, Json, mask_credentials
from ..core.model_manifest import is_commit, is_sound
from .sources import STALL_SECONDS, add_login

ENDPOINT, TOKEN = "MODELSCOPE_ENDPOINT", "MODELSCOPE_API_TOKEN"
DEFAULT_ENDPOINT = "https://modelscope.cn"
# It cuts a listing there, and does not say so.
LISTING_LIMIT = 3000
MOST_FOLDERS = 200
MOST_REVISIONS = 20
ANSWER_LIMIT = 32 << 20
CHECK_PROXY = "the proxy settings (`download_env`). A host without internet needs a `bundle`."
CHECK_ROUTE = f"Check {ENDPOINT} and {CHECK_PROXY}"


class File(NamedTuple):
    size: int
    sha256: str


class Listing(NamedTuple):
    revision: str
    """The name under which the hub gives these files."""
    commit: str
    files: dict[str, File]


class Absent(HostError):
    pass


def _commit_of(data: Json, entries: list[Json], files: dict[str, File]) -> str:
    """A listing abbreviates its commit, and has it in full only at the files that this commit changed.

    A merge changes none. A digest of the files then stands for it, by which replicas agree just as well.
    """
    latest = data.get("LatestCommitter") or {}
    short = latest.get("ShortId") or "none"
    told = (str(commit) for commit in (latest.get("Id"), *(entry.get("Revision") for entry in entries)))
    digest = hashlib.sha256(json.dumps(sorted(files.items())).encode()).hexdigest()[:40]
    return next((commit for commit in told if is_commit(commit) and commit.startswith(short)), digest)


class Repository:
    def __init__(self, name: str, env: Mapping[str, str], opener: Callable[..., Any] = urlopen) -> None:
        endpoint = (env.get(ENDPOINT) or DEFAULT_ENDPOINT).strip().rstrip("/")
        scheme, _, rest = (endpoint if "://" in endpoint else f"https://{endpoint}").partition("://")
        self._login, _, place = rest.rpartition("@")
        self.name, self.endpoint = name, f"{scheme}://{place}"
        self._token, self._opener = env.get(TOKEN, "").strip(), opener

    def failure(self, what: str, fix: str) -> HostError:
        said = what.replace(self._token, "***") if self._token else what
        return HostError(f"cannot download {self.name} from {self.endpoint}: {said[:400]}", fix)

    def _get(self, route: str, query: Mapping[str, str], span: str = "") -> Any:
        url = f"{self.endpoint}/api/v1/models/{quote(self.name)}/{route}?{urlencode(query)}".rstrip("?")
        request = Request(url, headers={"User-Agent": "gpufleet", **({"Range": f"bytes={span}"} if span else {})})
        if self._token:  # its older routes read only the cookie. Large files redirect to a store, which gets neither
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            request.add_unredirected_header("Cookie", f"m_session_id={self._token}")
        if self._login:  # a mirror's own
            add_login(request, unquote(self._login))
        try:
            return self._opener(request, timeout=STALL_SECONDS)
        except HTTPError as error:
            if error.code in (401, 403):
                what = "it refuses the token" if self._token else "it asks for a token"
                fix = "Set `hub_token` to an access token of a ModelScope account that may read the model."
                raise self.failure(f"{what} (HTTP {error.code})", fix) from None
            raise

    def _data(self, route: str, **query: str) -> Json:
        try:
            with self._get(route, query) as response:
                answer = json.loads(response.read(ANSWER_LIMIT))
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(error, HTTPError) and error.code in (400, 404):
                raise Absent(route) from None
            reason = "its answer is not JSON" if isinstance(error, json.JSONDecodeError) else str(error)
            raise self.failure(mask_credentials(reason), CHECK_ROUTE) from None
        if not answer.get("Data"):
            raise Absent(route)
        data: Json = answer["Data"]
        return data

    def _revisions(self) -> list[str]:
        try:
            named = self._data("revisions")["RevisionMap"]
        except Absent:
            fix = "Give its id on ModelScope, whose owner often differs from Hugging Face's."
            raise self.failure("there is no such model", f"{fix} A private one needs `hub_token`.") from None
        return [str(one["Revision"]) for kind in ("Branches", "Tags") for one in named.get(kind) or []][:MOST_REVISIONS]

    def _walk(self, revision: str) -> Iterator[Json]:
        roots = [""]
        for root in roots:
            query = {"Revision": revision, "Recursive": "False", **({"Root": root} if root else {})}
            entries = self._data("repo/files", **query)["Files"] or []
            roots += [entry["Path"] for entry in entries if entry["Type"] == "tree"]
            if len(entries) >= LISTING_LIMIT or len(roots) > MOST_FOLDERS:
                what = f"it has a folder of {LISTING_LIMIT} files, or more than {MOST_FOLDERS} folders"
                raise self.failure(what, "Put the model in a folder on the host, and name that as `model`.")
            yield from entries

    def _listing(self, revision: str) -> Listing:
        data = self._data("repo/files", Revision=revision, Recursive="True")
        if not data.get("Files"):
            raise Absent(revision)
        entries = data["Files"] if len(data["Files"]) < LISTING_LIMIT else list(self._walk(revision))
        blobs = (entry for entry in entries if entry["Type"] != "tree")
        files = {str(one["Path"]): File(int(one["Size"]), str(one.get("Sha256")).lower()) for one in blobs}
        for path, file in files.items():
            if not is_sound(path, file.sha256):
                raise self.failure(f"it lists {path!r} outside the model, or with no checksum", CHECK_ROUTE)
        return Listing(revision, revision if is_commit(revision) else _commit_of(data, entries, files), files)

    def _find(self, revision: str, commit: str | None) -> Listing:
        def names() -> Iterator[str]:
            yield revision
            if commit:  # a digest is known only under the branch or tag that has those files
                yield from (name for name in (commit, *self._revisions()) if name != revision)

        for name in names():
            with suppress(Absent):
                listing = self._listing(name)
                if commit in (None, listing.commit):
                    return listing
        if commit and commit != revision:
            what = f"{revision} has moved on from {commit}, which the hub no longer gives"
            raise self.failure(what, "Deploy from a bundle that has it, or set `revision` to another tag or commit.")
        raise self.failure(
            f"it has no revision {revision}", f"Set `revision` to one of: {', '.join(self._revisions())}."
        )

    def listing(self, revision: str, commit: str | None = None) -> Listing:
        """List the files of a branch, tag or commit. With `commit`, as they were when it stood for that."""
        try:
            return self._find(revision, commit or (revision if is_commit(revision) else None))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise self.failure("its answer is not as ModelScope's", CHECK_ROUTE) from None

    def open(self, listing: Listing, path: str, span: str = "") -> Any:
        """`span` is as in a Range header. The status is 206 if the hub kept to it."""
        return self._get("repo", {"Revision": listing.revision, "FilePath": path}, span)

    def beginning(self, listing: Listing, path: str, count: int) -> bytes:
        with self.open(listing, path, f"0-{count - 1}") as response:
            return bytes(response.read(count))
