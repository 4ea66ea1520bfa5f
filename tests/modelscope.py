"""A ModelScope with one model. tests/agent/test_modelscope.py holds it against ModelScope's own client.

The routes are those that modelscope-hub 0.5.1 calls. LatestCommitter, each file's Revision, the redirect of large
files and `Files: null` are as other clients' public source records them of the real hub.
"""

import hashlib
import json
from urllib.parse import parse_qs, quote, unquote, urlsplit

MODEL = "owner/Tiny-Chat"
LISTING_LIMIT = 3000


class ModelScope:
    """An `answer` for http_server."""

    def __init__(self, files, model=MODEL, token=None):
        self.model, self.token = model, token
        self.commits, self.refs, self.merges, self.requests = {}, {}, set(), []
        self.takes_commits = True
        self.spoil = lambda path, content: content
        self.commit(files, tag="v2.0.1")

    def commit(self, files, tag=None, merge=False):
        commit = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.refs.get("master"), {}) | files
        self.refs |= dict.fromkeys(filter(None, ["master", tag]), commit)
        self.merges |= {commit} if merge else set()
        return commit

    def downloads(self):
        """The path and the range of each request for a file."""
        return [(query["FilePath"], headers["Range"]) for _, query, headers in self.requests if "FilePath" in query]

    def _entries(self, commit, root, recursive):
        files, changed_in = self.commits[commit], "f" * 40 if commit in self.merges else commit
        folders = {path[:end] for path in files for end, letter in enumerate(path) if letter == "/"}
        for path in sorted({*files, *folders}):
            parent = path.rpartition("/")[0]
            if parent == root or (recursive and (not root or path.startswith(f"{root}/"))):
                entry = {"Name": path.rpartition("/")[2], "Path": path, "Revision": changed_in}
                if path in folders:
                    yield entry | {"Type": "tree", "Size": 0, "Sha256": ""}
                else:
                    sha256 = hashlib.sha256(files[path]).hexdigest()
                    yield entry | {"Type": "blob", "Size": len(files[path]), "Sha256": sha256}

    def _file(self, request, commit, path):
        content = self.commits[commit][path]
        first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        span = slice(int(first), min(int(last) + 1, len(content)) if last else len(content))
        request.send_response(206 if "Range" in request.headers else 200)
        request.send_header("Content-Length", len(content[span]))
        if "Range" in request.headers:
            request.send_header("Content-Range", f"bytes {span.start}-{span.stop - 1}/{len(content)}")
        request.end_headers()
        request.wfile.write(self.spoil(path, content[span]))

    def __call__(self, request):
        url = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.requests.append((url.path, query, request.headers))
        if url.path.startswith("/store/"):
            return self._file(request, *unquote(url.path).split("/", 3)[2:])
        route = url.path.removeprefix(f"/api/v1/models/{self.model}")
        if route not in ("/revisions", "/repo/files", "/repo"):
            return 404, {"Code": 10010205001, "Message": "record not found", "Success": False}
        if self.token and f"m_session_id={self.token}" not in request.headers.get("Cookie", ""):
            return 401, {"Code": 401, "Message": f"bad token {request.headers['Authorization']}", "Success": False}
        if route == "/revisions":
            named = [{"Revision": name, "CreatedAt": 1700000000} for name in self.refs]
            return _ok({"RevisionMap": {"Branches": named[:1], "Tags": named[1:]}})
        revision = query["Revision"]
        commit = revision if self.takes_commits and revision in self.commits else self.refs.get(revision)
        if route == "/repo/files":
            if not commit:
                return _ok({"Files": None})
            entries = list(self._entries(commit, query.get("Root", ""), query["Recursive"] == "True"))
            return _ok({"Files": entries[:LISTING_LIMIT], "LatestCommitter": {"Id": "", "ShortId": commit[:8]}})
        if query["FilePath"] not in self.commits.get(commit, {}):
            return 404, {"Code": 404, "Message": "no such file", "Success": False}
        if query["FilePath"].endswith((".safetensors", ".bin")):
            request.send_response(302)
            request.send_header("Location", f"/store/{commit}/{quote(query['FilePath'])}")
            request.send_header("Content-Length", 0)
            return request.end_headers()
        return self._file(request, commit, query["FilePath"])


def _ok(data):
    return 200, json.dumps({"Code": 200, "Data": data, "Message": "success", "Success": True}).encode()
