"""HTTP calls that never go through a proxy, and say plainly why they failed."""

from __future__ import annotations

import http.client
import json
import socket
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator
from urllib.parse import urlsplit

from ..core.common import HostError
from ..core.layout import SERVICE_VARIABLE
from ..core.processes import listeners

if TYPE_CHECKING:
    from ..protocol.results import HttpStatus, Result

CALL_SECONDS = 5
# How many a trial asks a language model for.
TOKENS = 12
LIMIT = 4 << 20


class Refused(HostError):
    """Nothing listens there."""


class Silent(HostError):
    """It took the call, and did not answer in time."""


class Rejected(HostError):
    """It does not take such a request: HTTP 400 or 501."""


def connect(url: str, timeout: float) -> http.client.HTTPConnection:
    """TLS is only for a port of this host, whose certificate names what clients call, and so is not verified."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname or "", parts.port, timeout=timeout)
    try:
        connection.connect()
    except socket.timeout:
        raise HostError(f"no connection to {parts.netloc} within {timeout:.0f} s, as if a firewall drops it") from None
    except OSError as error:
        kind = Refused if isinstance(error, ConnectionRefusedError) else HostError
        raise kind(f"no connection to {parts.netloc}: {error.strerror or error}") from None
    if parts.scheme == "https":
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        try:
            connection.sock = context.wrap_socket(connection.sock)
        except socket.timeout:
            raise Silent(f"{parts.netloc} took the call, then was silent for {timeout:.0f} s") from None
        except OSError as error:
            raise HostError(f"{parts.netloc} does not speak TLS ({type(error).__name__})") from None
    return connection


@contextmanager
def opened(
    url: str, timeout: float, method: str = "GET", body: Any = None, token: str | None = None
) -> Iterator[http.client.HTTPResponse]:
    """`body` is bytes, sent as they are, or else a value to send as JSON."""
    parts = urlsplit(url)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    if body is not None and not isinstance(body, bytes):
        body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
    connection = connect(url, timeout)
    try:
        connection.request(method, f"{parts.path}?{parts.query}".rstrip("?"), body, headers)
        yield connection.getresponse()
    except socket.timeout:
        raise Silent(f"{parts.netloc} took the call, then was silent for {timeout:.0f} s") from None
    except (OSError, http.client.HTTPException) as error:
        raise HostError(f"the connection to {parts.netloc} broke off ({type(error).__name__})") from None
    finally:
        connection.close()


def fetch(url: str, timeout: float, method: str = "GET", body: Any = None, token: str | None = None) -> tuple[int, str]:
    with opened(url, timeout, method, body, token) as response:
        return response.status, response.read(LIMIT).decode(errors="replace")


def refusal(url: str, status: int, text: str) -> HostError:
    kind = Rejected if status in (400, 501) else HostError
    return kind(f"{url} gave HTTP {status}: {' '.join(text.split())[:300]}")


@contextmanager
def streamed(url: str, timeout: float, body: Any, token: str | None = None) -> Iterator[http.client.HTTPResponse]:
    """POST, and give the reply unread if its status is 200."""
    with opened(url, timeout, "POST", body, token) as response:
        if response.status != 200:
            raise refusal(url, response.status, response.read(1000).decode(errors="replace"))
        yield response


def parse(url: str, status: int, text: str) -> Any:
    if status != 200:
        raise refusal(url, status, text)
    try:
        return json.loads(text)
    except ValueError:
        raise HostError(f"{url} gave no JSON, so another program may have the port") from None


def answers(url: str, timeout: float, statuses: list[int]) -> HttpStatus:
    status, text = fetch(url, timeout)
    if status not in statuses:
        raise refusal(url, status, text)
    return {"status": status}


def listening(work: str, timeout: float) -> Result:
    if not any((listener.get("env") or {}).get(SERVICE_VARIABLE) == work for listener in listeners()):
        raise HostError("it listens on no port")
    return {}
