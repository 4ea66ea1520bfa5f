"""Serving the last round: Prometheus's metrics, and the HTML report."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gevent
from gevent.pywsgi import WSGIHandler, WSGIServer

from gpufleet.errors import UsageError
from gpufleet.settings import with_port

MOST_CLIENTS = 32
CLIENT_SECONDS = 30
TYPES = {"/": "text/html; charset=utf-8", "/metrics": "text/plain; version=0.0.4; charset=utf-8"}
Pages = Callable[[str], str]


class _Handler(WSGIHandler):  # type: ignore[misc]
    def handle(self) -> None:
        with gevent.Timeout(CLIENT_SECONDS, False):  # or idle clients would use up the places
            super().handle()


@contextmanager
def serving(address: str, port: int, pages: Pages) -> Iterator[None]:
    """`pages` gives the text at a path of TYPES, which is empty until there is one."""

    def answer(request: dict[str, Any], start: Callable[[str, list[tuple[str, str]]], object]) -> list[bytes]:
        path, status, kind = request["PATH_INFO"], "200 OK", "text/plain"
        if path not in TYPES or request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            status, text = "404 Not Found", f"There are {' and '.join(TYPES)}.\n"
        elif text := pages(path):
            kind = TYPES[path]
        else:
            status, text = "503 Service Unavailable", "No round has ended yet.\n"
        body = text.encode()
        start(status, [("Content-Type", kind), ("Content-Length", str(len(body))), ("Connection", "close")])
        return [body] if request["REQUEST_METHOD"] != "HEAD" else []

    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        message = f"cannot listen on {with_port(address, port)}: {getattr(error, 'strerror', None) or error}"
        raise UsageError(f"{message}\n  fix: Choose another --port or --listen.") from None
    server = WSGIServer(listener, answer, spawn=MOST_CLIENTS, log=None, error_log=None, handler_class=_Handler)
    server.start()
    try:
        yield
    finally:
        server.stop()
