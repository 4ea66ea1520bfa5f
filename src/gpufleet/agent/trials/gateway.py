"""What a gateway routes to, and whom it and its replicas turn away."""

from __future__ import annotations

import os
import ssl
import time
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..core.common import at_once
from .openai import token_of
from .web import CALL_SECONDS, connect, fetch, parse

if TYPE_CHECKING:
    from ..protocol.results import ApiKey, Routes, SeenRoute

# A replica that has just come back is up by the next check.
SETTLE_SECONDS = 3
ENGINE_PAGES = ("/metrics", "/invocations", "/slots")


def _status(url: str, token: str | None = None) -> int:
    """The request names no model, so nothing would be generated."""
    return fetch(url, CALL_SECONDS, "POST", {}, token)[0]


def _certificate(url: str) -> str | None:
    if urlsplit(url).scheme != "https":
        return None
    connection = connect(url, CALL_SECONDS)
    try:
        assert isinstance(connection.sock, ssl.SSLSocket)
        return ssl.DER_cert_to_PEM_cert(connection.sock.getpeercert(binary_form=True) or b"")
    finally:
        connection.close()


def _replicas(metrics_url: str) -> list[SeenRoute]:
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        found: list[SeenRoute] = parse(metrics_url, *fetch(f"{metrics_url}/replicas", CALL_SECONDS))
        if all(one["state"] != "down" for one in found) or time.monotonic() > deadline:
            return found
        time.sleep(0.5)


def routes(url: str, metrics_url: str, key: ApiKey, timeout: float) -> Routes:
    replicas = _replicas(metrics_url)
    calls = {}
    for index, one in enumerate(replicas):
        address = f"[{one['address']}]" if ":" in one["address"] else one["address"]
        if one["state"] == "up":
            calls[str(index)] = partial(_status, f"http://{address}:{one['port']}/v1/completions")
    for number, status in at_once(calls, CALL_SECONDS)[0].items():
        replicas[int(number)]["stranger"] = status
    return {
        "replicas": replicas,
        "strangers": [_status(f"{url}/v1/completions", token) for token in (None, os.urandom(16).hex())],
        "passed_on": [page for page in ENGINE_PAGES if _status(url + page, token_of(key)) != 404],
        "certificate": _certificate(url),
    }
