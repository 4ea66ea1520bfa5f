"""Runs an engine only while all the hosts of its replica run theirs: span_member.py SPAN.json PROGRAM...

vLLM's ranks do not follow each other down: without a follower the head hangs its requests and reports good health.
So each member tells its state over HTTP, and only reads the others': the head its followers', and they the head's.
A run of the replica has an id. The followers start once the head offers one, and the head once they all have.
When a member leaves the run, the others kill their engines and wait for the next.
"""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

STATE_PAGE = "/gpufleet/state"
POLL_SECONDS = 1
CALL_SECONDS = 3
# A host that loads a model may be slow to answer. One that refuses the connection is gone at once.
SILENCE_SECONDS = 15
# More than the engine's own launcher takes to clear up, and less than the service managers wait before they kill.
STOP_SECONDS = 27
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def say(text: str) -> None:
    print(f"gpufleet: {text}", flush=True)


def fetch(url: str, key: str | None = None) -> str:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    with DIRECT.open(request, timeout=CALL_SECONDS) as response:
        return str(response.read(2**24).decode())


class Peer:
    """Another member, as it was last heard."""

    def __init__(self, host: str, url: str) -> None:
        self.host, self.url = host, url
        self.state: dict[str, Any] = {}
        self.absence, self._heard = "does not answer", 0.0

    def poll(self) -> None:
        try:
            self.state, self._heard = dict(json.loads(fetch(self.url + STATE_PAGE))), time.monotonic()
        except Exception as error:  # whatever holds its port may answer anything
            reason = getattr(error, "reason", error)
            if isinstance(reason, ConnectionRefusedError) or time.monotonic() - self._heard > SILENCE_SECONDS:
                self.state, self.absence = {}, f"does not answer at {self.url}: {reason}"

    def watch(self) -> None:
        while True:
            self.poll()
            time.sleep(POLL_SECONDS)


class Member:
    def __init__(self, span: dict[str, Any], command: list[str]) -> None:
        self.span, self.command, self.is_head = span, command, span["rank"] == 0
        self.peers = [Peer(**one) for one in (span["members"][1:] if self.is_head else span["members"][:1])]
        self.state: dict[str, Any] = {"settings": span["settings"], "run": None, "failed": None}
        self.engine: subprocess.Popen[bytes] | None = None
        self._said = ""

    def load(self) -> str:
        """The head's gauges, and what tells that they move. The followers are drained by these."""
        load = self.span["load"]
        key = Path(load["key_file"]).read_text().strip() if load["key_file"] else None
        namespaces = tuple(re.split("[:_]", gauge)[0] for gauge in load["gauges"])
        try:
            lines = fetch(load["url"], key).splitlines()
        except OSError as error:
            if not isinstance(getattr(error, "reason", error), ConnectionRefusedError):
                raise
            lines = [f"{gauge} 0" for gauge in load["gauges"]]
        return "".join(f"{line}\n" for line in lines if line.startswith(namespaces))

    def _why_not_with(self, peer: Peer, run: str | None) -> str | None:
        state = peer.state
        if not state:
            return f"{peer.host} {peer.absence}"
        if state.get("settings") != self.span["settings"]:
            return f"{peer.host} has other settings, of another deploy"
        return None if run and state.get("run") == run and not state.get("failed") else f"{peer.host} is starting anew"

    def _missing(self, run: str | None) -> str | None:
        return next(filter(None, (self._why_not_with(peer, run) for peer in self.peers)), None)

    def _join(self) -> None:
        self.state |= {"run": secrets.token_hex(8) if self.is_head else None, "begun": False}
        while True:
            offered = self.state["run"] if self.is_head else self.peers[0].state.get("run")
            # A head that has begun would never let a newcomer in.
            is_closed = not self.is_head and self.peers[0].state.get("begun")
            missing = self._missing(None if is_closed else offered)
            if not missing:
                self.state |= {"run": offered, "begun": True}
                return
            if missing != self._said:
                say(f"waiting for the other hosts: {missing}")
                self._said = missing
            time.sleep(POLL_SECONDS / 4)

    def _failure(self) -> str | None:
        if self.engine and (status := self.engine.poll()) is not None:
            return f"the engine on {self.span['members'][self.span['rank']]['host']} exited with status {status}"
        states = [peer.state for peer in self.peers]
        return next(
            (one["failed"] for one in states if one.get("failed") and one.get("run") == self.state["run"]), None
        )

    def end_engine(self) -> None:
        """With all its workers, which outlive an engine that is killed."""
        if engine := self.engine:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(engine.pid, signal.SIGTERM)
                engine.wait(STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)
            engine.wait()
            self.engine = None

    def leave(self) -> None:
        self.state["run"] = None  # first, so that the others do not take its engine's end for a failure
        self.end_engine()

    def run(self) -> None:
        for peer in self.peers:
            threading.Thread(target=peer.watch, daemon=True).start()
        while True:
            self._join()
            self.engine, self._said = subprocess.Popen(self.command, process_group=0), ""
            while not (failure := self._failure()) and not (missing := self._missing(self.state["run"])):
                time.sleep(POLL_SECONDS / 4)
            if failure:  # all exit, so that each host's service manager counts it, and a deploy gives up early
                self.state["failed"] = failure
                self.end_engine()
                time.sleep(3 * POLL_SECONDS)
                sys.exit(f"gpufleet: {failure}")
            say(f"stopping the engine, since {missing}")
            self.leave()


def listen(member: Member) -> None:
    own = urlsplit(member.span["members"][member.span["rank"]]["url"])
    allowed = {urlsplit(one["url"]).hostname for one in member.span["members"]}

    class Handler(BaseHTTPRequestHandler):
        timeout = CALL_SECONDS

        def do_GET(self) -> None:
            status, text = 404, ""
            if self.path == STATE_PAGE:
                status, text = 200, json.dumps(member.state)
            elif self.path == "/metrics" and member.is_head and self.client_address[0] in allowed:
                try:
                    status, text = 200, member.load()
                except OSError as error:
                    status, text = 502, str(error)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    # Not HTTPServer, which looks up its own name.
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in (own.hostname or "") else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    threading.Thread(target=Server((own.hostname or "", own.port or 0), Handler).serve_forever, daemon=True).start()


def main() -> None:
    member = Member(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2:])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listen(member)
    try:
        member.run()
    finally:
        member.leave()


if __name__ == "__main__":
    main()
