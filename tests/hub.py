"""A hub with one model, for the real huggingface_hub client. Its branch can move."""

import hashlib
import json
import re

from tests.support import header

MODEL = "org/model"


def files_at(commit):
    weights = header(w=("F16", 20, 40)) + commit.encode()
    config = json.dumps({"architectures": ["LlamaForCausalLM"]}).encode()
    return {"config.json": config, "model.safetensors": weights, "docs/note.md": b"text"}


def commit_in(weights):
    return weights[-40:].decode()


class Hub:
    """An `answer` for http_server. With `moving`, main has a new commit each time that it is asked for."""

    def __init__(self, moving=False, files=files_at):
        self.main, self.moving, self.asked, self.files_at = "a" * 40, moving, [], files

    def move(self):
        self.main = hashlib.sha1(self.main.encode()).hexdigest()

    def __call__(self, request):
        if asked := re.match(rf"/api/models/{MODEL}/revision/(\w+)", request.path):
            self.asked.append(asked[1])
            commit = self.main if asked[1] == "main" else asked[1]
            if self.moving and asked[1] == "main":
                self.move()
            files = [{"rfilename": name, "size": len(content)} for name, content in self.files_at(commit).items()]
            return 200, {"id": MODEL, "sha": commit, "siblings": files}
        wanted = re.match(rf"/{MODEL}/resolve/(\w+)/(.+)", request.path)
        if not wanted:
            return 404, {}
        content = self.files_at(wanted[1])[wanted[2]]
        request.send_response(200)
        request.send_header("ETag", hashlib.sha256(content).hexdigest())
        request.send_header("X-Repo-Commit", wanted[1])
        request.send_header("Content-Length", len(content))
        request.end_headers()
        if request.command == "GET":
            request.wfile.write(content)
        return None
