"""Services under a supervisord of our own, for hosts without systemd or without root."""

from __future__ import annotations

import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import processes, records, trust
from .common import SYSTEM_PATH, HostError, Json, run, tail, wait_until
from .disk import delete, read_text, write_text
from .layout import SERVICE_VARIABLE, TOOLS, Layout
from .systemd import RECENT_SECONDS

if TYPE_CHECKING:
    from ..protocol.releases import ManagedService, ServiceState

# A socket's path may have 107 bytes, which a deep prefix exceeds; both ends name it through /proc instead.
CONFIG = """\
[supervisord]
directory=%(here)s
logfile=%(here)s/supervisord.log
logfile_maxbytes=5MB
logfile_backups=2
pidfile=%(here)s/supervisord.pid
childlogdir=%(here)s

[unix_http_server]
file=/proc/self/cwd/supervisor.sock

[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface

[include]
files=programs/*.conf
"""
LINE_BYTES = 2000
_STATES: dict[str, ServiceState] = {
    "RUNNING": "running",
    "STARTING": "running",
    "BACKOFF": "restarting",
    "EXITED": "restarting",
}


def _end_of(path: Path, size: int) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


class Supervisor:
    name = "supervisor"

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.folder = layout.supervisor

    def definition(self, service: str) -> Path:
        return self.folder / "programs" / f"{service}.conf"

    def _call(self, method: str, *arguments: Any) -> Any:
        import http.client
        import xmlrpc.client

        folder = os.open(self.folder, os.O_RDONLY)
        connection = http.client.HTTPConnection("supervisor")
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.settimeout(90)
            connection.sock.connect(f"/proc/self/fd/{folder}/supervisor.sock")
            connection.request("POST", "/RPC2", xmlrpc.client.dumps(arguments, f"supervisor.{method}").encode())
            return xmlrpc.client.loads(connection.getresponse().read())[0][0]
        finally:
            connection.close()
            os.close(folder)

    def _programs(self) -> dict[str, Json] | None:
        """None where supervisord is not running."""
        import xmlrpc.client

        try:
            return {program["name"]: program for program in self._call("getAllProcessInfo")}
        except (FileNotFoundError, ConnectionError, xmlrpc.client.Fault):
            return None

    def observe(self) -> dict[str, ManagedService]:
        names = [path.stem for path in sorted(self.folder.glob("programs/*.conf"))]
        programs = (self._programs() if names else None) or {}
        found: dict[str, ManagedService] = {}
        for name in names:
            program = programs.get(name, {})
            state = _STATES.get(program.get("statename", ""), "stopped")
            pid = program["pid"] if state == "running" else None
            found[name] = {"state": state, "pid": pid, "exits": self._recent_exits(name), "enabled": True}
        return found

    def _recent_exits(self, service: str) -> list[str]:
        record = records.read(self.layout.started(service), records.STARTED)
        started = record["time"] if record else 0
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(max(int(started), time.time() - RECENT_SECONDS)))
        pattern = rf"^(\S+ [\d:]+),\d+ \w+ exited: {re.escape(service)} \(([^;]+);"
        log = _end_of(self.folder / "supervisord.log", 1 << 18)
        return [reason for when, reason in re.findall(pattern, log, re.MULTILINE) if when >= since]

    def prepare(self, service: str) -> None:
        self.layout.logs.mkdir(mode=0o750, exist_ok=True)
        reason = trust.other_writer(self.layout.logs, ancestors=False)
        if reason:
            raise HostError(f"supervisord cannot keep its logs there, since {reason}", "Move that folder away.")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        (self.layout.logs / f"{service}.log").touch()
        if read_text(self.folder / "supervisord.conf") != CONFIG:
            write_text(self.folder / "supervisord.conf", CONFIG)

    def start(self, service: str) -> None:
        if self._programs() is not None and not self._daemon_is_current():
            self.quit_if_idle()  # or else it would keep an old stack from being pruned
        if self._programs() is None:
            self._start_daemon()
        self._forget(service)
        self._call("reloadConfig")
        self._call("addProcessGroup", service)
        self._call("startProcess", service, False)

    def _stack(self) -> Path:
        """Return the stack that has supervisord. A release with no tools stack has it in the host's own."""
        tools = self.layout.current / TOOLS
        return (tools if tools.exists() else self.layout.current / "stack").resolve()

    def _daemon_is_current(self) -> bool:
        return self._stack() in Path(os.path.realpath(f"/proc/{self._call('getPID')}/exe")).parents

    def _start_daemon(self) -> None:
        # Services inherit this, so it holds no proxy or secret of the login. Containers find the driver by the path.
        env = {"PATH": SYSTEM_PATH, "TZ": "UTC", "LANG": "C.UTF-8", "PYTHONNOUSERSITE": "1"}
        env.update({name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ})
        program = self._stack() / "bin/supervisord"
        run([program, "--configuration", self.folder / "supervisord.conf"], 60, env=env, cwd=self.folder)
        wait_until(lambda: self._programs() is not None, "supervisord did not answer")

    def _forget(self, service: str) -> None:
        self.stop(service)
        if service in (self._programs() or {}):
            self._call("removeProcessGroup", service)

    def stop(self, service: str) -> None:
        if service in (self._programs() or {}):
            self._call("stopProcessGroup", service, True)
        # supervisord has no cgroup, so children can outlive a service, and services a killed supervisord.
        work = self.layout.work(service)
        if work.exists():
            uid, what = work.stat().st_uid, f"the processes of {service} did not end"
            wait_until(lambda: not processes.kill_marked(SERVICE_VARIABLE, work, uid), what)

    def disable(self, service: str) -> None:
        """supervisord starts nothing at a boot."""

    def remove(self, service: str) -> None:
        self._forget(service)
        delete(self.definition(service))

    def log(self, service: str, lines: int) -> str:
        path = self.layout.logs / f"{service}.log"
        return tail("".join(_end_of(file, LINE_BYTES * lines) for file in (Path(f"{path}.1"), path)), lines)

    def log_after(self, service: str, cursor: str, lines: int) -> tuple[str, str]:
        """As under systemd. The cursor is a file's inode and a place in it, and so outlasts a rotation."""
        path, unread = self.layout.logs / f"{service}.log", b""
        inode, _, place = cursor.partition(":")
        for one in (Path(f"{path}.1"), path):
            with suppress(FileNotFoundError), open(one, "rb") as file:
                status = os.fstat(file.fileno())
                is_same = str(status.st_ino) == inode
                if place and not is_same and one != path:
                    continue  # it was read before its rotation
                start = int(place) if is_same and int(place) <= status.st_size else 0
                start = file.seek(max(start, status.st_size - LINE_BYTES * lines))
                whole = b"".join(file.read().rpartition(b"\n")[:2]) if place and one == path else file.read()
                unread, cursor = unread + whole, f"{status.st_ino}:{start + len(whole)}"
        return unread.decode(errors="replace"), cursor

    def quit_if_idle(self) -> None:
        programs = self._programs()
        if programs is not None and not any(program["statename"] in _STATES for program in programs.values()):
            pid = self._call("getPID")
            self._call("shutdown")
            wait_until(lambda: processes.environment_of(pid) is None, "supervisord did not end")
