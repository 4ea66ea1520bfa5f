"""A prefix whose services are held by a fake service manager, so that a switch takes milliseconds."""

import getpass
import hashlib
import os
from contextlib import contextmanager, suppress

from gpufleet.agent.actions import claim, release
from gpufleet.agent.core import history, records
from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe import services, state
from tests.support import http_server

STACK = {
    **dict.fromkeys(("id", "name", "lock_digest", "python"), "x"),
    "build": {"accelerator": "cpu", "ops": [], "architectures": []},
    "imports": [],
    "taken": 1,
    "packages": {},
    "entries": [],
    "tools": {},
}


class FakeManager:
    """A service answers unless its definition says "broken", which is read from the disk at its start."""

    name = "fake"

    def __init__(self, layout):
        self.units, self.running, self.events, self.on_stop = layout.supervisor / "programs", {}, [], None

    def definition(self, service):
        return self.units / service

    def observe(self):
        names = [path.name for path in sorted(self.units.glob("[!.]*"))]
        pids = {name: os.getpid() if name in self.running else None for name in names}
        return {
            name: {
                "state": "running" if pid else "stopped",
                "pid": pid,
                "exits": [],
                "enabled": True,
                "configured_env": {},
            }
            for name, pid in pids.items()
        }

    def prepare(self, service):
        pass

    def start(self, service):
        self.events.append(f"start {service}")
        if "broken" not in (text := self.definition(service).read_text()):
            self.running[service] = text

    def stop(self, service):
        self.events.append(f"stop {service}")
        self.running.pop(service, None)
        if self.on_stop:
            self.on_stop()

    def disable(self, service):
        pass

    def remove(self, service):
        self.definition(service).unlink()

    def log(self, service, lines):
        return f'the log of {service}\n127.0.0.1 - "GET /api/v1/chat/completions HTTP/1.1" 405\n'


class Bench:
    def __init__(self, prefix):
        self.layout = Layout(str(prefix), getpass.getuser())
        self.manager = FakeManager(self.layout)
        self.further_keys = lambda name, definition: {}

    def answer(self, request):
        action, _, name = request.path[1:].partition("/")
        if action == "drain":
            self.manager.events.append(f"drain {name}")
        return (200 if name in self.manager.running else 503), {}

    def add_stack(self, name):
        folder = self.layout.stacks / f"{name}-{digest_of(name)}"
        if not folder.exists():
            (folder / "bin").mkdir(parents=True)
            (folder / "bin/python").touch()
            (folder / "stack.json").write_text(records.STACK.text(STACK))
        return folder

    def _health(self, name, secrets):
        def call(action):
            arguments = {"url": f"{self.url}/{action}/{name}", "statuses": [200]}
            return {"action": "web.answers", "arguments": arguments, "timeout": 30}

        own = {"pools": [name.rstrip("0123456789")], "secrets": list(secrets.get(name, {})), "open_ports": []}
        return {"ready": {"0": call("ready")}, "drain": call("drain"), "start_timeout": 30, "retry_line": None} | own

    def switch(self, stack="s", secrets=None, covered=(), routes=None, **definitions):
        """Return the release's id. `routes` is a file that the services reload."""
        entries = [
            {"name": name, "manager": "fake", "digest": digest_of(text), "definition": text, "files": {"conf": text}}
            | {"env": {}, "gpus": [], "allotted_ports": {}}
            | self.further_keys(name, text)
            for name, text in definitions.items()
        ]
        for entry in entries if routes else []:
            file = self.layout.service_files(entry["name"]) / "routes"
            script = f'echo "$(cat {file}) $MAINPID" >>{self.layout.var}/reloaded; ! grep bad {file}'
            entry["files"]["routes"] = routes
            entry["reload"] = {"files": ["routes"], "command": ["/bin/sh", "-c", script]}
        with suppress(OSError), claim.holding(self.layout):
            pass
        content = {"stack": self.add_stack(stack).name, "addresses": {}, "services": entries, "programs": {"run": "x"}}
        health = {name: self._health(name, secrets or {}) for name in definitions}
        self.manager.events.clear()
        release.switch(self.layout, {"id": digest_of(content), **content}, health, secrets or {}, list(covered), "now")
        return digest_of(content)

    def reloaded(self):
        log = self.layout.var / "reloaded"
        return log.read_text().splitlines() if log.exists() else []

    def history(self):
        return history.read(self.layout)

    def faults(self):
        return [fault["part"] for fault in state.examine(self.layout)["faults"]]

    def files(self):
        """Every file and link with its content, but for the record of changes."""
        return {
            str(path.relative_to(self.layout.prefix)): hashlib.md5(path.read_bytes()).hexdigest()
            if path.is_file()
            else ""
            for path in self.layout.prefix.rglob("*")
            if (not path.is_dir() or path.is_symlink()) and path != self.layout.changes
        }


@contextmanager
def bench(prefix, monkeypatch):
    made = Bench(prefix)
    monkeypatch.setattr(services, "MANAGERS", {"fake": lambda layout: made.manager})
    monkeypatch.setattr(release, "run_to_the_end", lambda: None)  # which would keep Ctrl-C from the tests
    with http_server(made.answer) as made.url:
        yield made


def fill(folder):
    """Take every free block of its file system."""
    with suppress(OSError), open(folder / "filler", "ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
