"""ASGI middleware, for vLLM's --middleware. Its own key guards only /v1 and its like, and /invocations generates."""

import hmac
import os
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# For health checks and Prometheus, which should not hold a key that generates. They show no prompt or answer.
OPEN = ("/health", "/metrics")
REFUSAL = {"error": {"message": "The API key is missing or wrong.", "type": "Unauthorized", "code": 401}}


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.key = Path(os.environ["GPUFLEET_KEY_FILE"]).read_bytes().strip()

    def _admits(self, scope: Scope) -> bool:
        headers, method = Headers(scope=scope), scope.get("method")
        if method in ("GET", "HEAD") and scope["path"] in OPEN:
            return True
        # A browser sends no key with this, and vLLM's CORS middleware answers it before any route.
        if method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        return bool(self.key) and hmac.compare_digest(sent, self.key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await JSONResponse(REFUSAL, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
