"""FastChat's real parts on loopback, with no host: the store's cu130 runs the files that a release would hold."""

import json
import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from gpufleet.services.fastchat import LAUNCHER, MODULES, part_files
from tests.lab.fleet import MODEL, ONE_THREAD, SMOLLM
from tests.support import eventually, free_ports, run

ENV = ONE_THREAD | {"LOGDIR": "", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}


def post(url, body=None):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


class Parts:
    def __init__(self, folder, store):
        store.give_stack()
        (self.python,) = store.prefix.glob("stacks/cu130-*/bin/python")
        self.folder, self.processes, self.urls = folder, {}, {}
        for part in MODULES:
            (folder / part).mkdir()
            for name, text in part_files(part).items():
                (folder / part / name).write_text(text)
        self.smollm = folder / MODEL
        self.smollm.mkdir()
        bundled = json.loads((store.bundle / "bundle.json").read_text())["models"]
        for name, file in bundled["{model}@{revision}".format(**SMOLLM)]["files"].items():
            (self.smollm / name).symlink_to(store.bundle / "files" / file["sha256"] / "blob")

    def script(self, path, *arguments):
        """Run it beside a worker's modules. Its last line is JSON."""
        env = ENV | {"PYTHONPATH": str(self.folder / "worker")}
        return json.loads(run(self.python, "-P", path, *arguments, env=env, timeout=600).stdout.splitlines()[-1])

    def start(self, name, part, *arguments, stock=None, env=None):
        """`stock` is a module of fastchat.serve, to run as FastChat ships it."""
        (port,) = free_ports(1)
        self.urls[name] = url = f"http://127.0.0.1:{port}"
        program = ["-m", f"fastchat.serve.{stock}"] if stock else [self.folder / part / LAUNCHER, part]
        address = ["--worker-address", url] if part == "worker" else []
        with open(self.folder / f"{name}.log", "w") as log:
            self.processes[name] = subprocess.Popen(
                [self.python, *program, "--host", "127.0.0.1", "--port", str(port), *address, *arguments],
                env=os.environ | ENV | (env or {}),
                stdout=log,
                stderr=log,
                cwd=self.folder,
            )

    def start_worker(self, name, model, served, *arguments, stock=None):
        env = {"GPUFLEET_MODEL": str(model), "GPUFLEET_DRAIN_FLAG": str(self.folder / f"{name}.draining")}
        where = ["--controller-address", self.urls["controller"], "--device", "cpu"]
        self.start(
            name, "worker", *where, "--model-path", model, "--model-names", served, *arguments, stock=stock, env=env
        )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, *names):
        def listens(name):
            assert self.processes[name].poll() is None, self.log(name)
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", urlsplit(self.urls[name]).port)) == 0

        eventually(lambda: all(map(listens, names)), 300)

    def client(self, api="api"):
        return openai.OpenAI(base_url=f"{self.urls[api]}/v1", api_key="none", max_retries=0, timeout=300)

    def registry(self):
        with urllib.request.urlopen(f"{self.urls['controller']}/gpufleet/workers", timeout=30) as response:
            return json.load(response)

    def kill(self, name):
        self.processes[name].kill()
        self.processes.pop(name).wait()


@contextmanager
def parts_in(folder, store):
    """With a controller and an API."""
    parts = Parts(folder, store)
    try:
        parts.start("controller", "controller")
        parts.start("api", "api", "--controller-address", parts.urls["controller"])
        parts.wait_for("controller", "api")
        yield parts
    finally:
        for name in list(parts.processes):
            parts.kill(name)
