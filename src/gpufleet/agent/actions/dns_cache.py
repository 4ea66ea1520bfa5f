"""urllib's handlers, for many requests to few servers."""

from __future__ import annotations

import http.client
import socket
import ssl
import urllib.request
from contextlib import suppress
from typing import Any


class Dialler:
    """Looks each name up once. Hundreds of lookups in a burst lose some, and each of those costs five seconds."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[str, int]] = {}

    def connect(self, address: tuple[str, int], *options: Any) -> socket.socket:
        with suppress(KeyError, OSError):
            return socket.create_connection(self._known[address], *options)
        connection = socket.create_connection(address, *options)
        self._known[address] = connection.getpeername()[:2]
        return connection

    def handlers(self, context: ssl.SSLContext) -> list[urllib.request.BaseHandler]:
        def dialled(kind: Any) -> Any:
            def make(*arguments: Any, **options: Any) -> Any:
                connection = kind(*arguments, **options)
                connection._create_connection = self.connect
                return connection

            return make

        class Plain(urllib.request.HTTPHandler):
            def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
                return self.do_open(dialled(http.client.HTTPConnection), request)

        class Secure(urllib.request.HTTPSHandler):
            def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
                return self.do_open(dialled(http.client.HTTPSConnection), request, context=context)

        return [Plain(), Secure(context=context)]
