"""Errors in OpenAI's shape and with its statuses, by which its clients choose what to raise and what to try again."""

import json
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: dict[str, str] | None = None) -> Any:
        return Response(json.dumps(self.body), self.status, headers, "application/json")


def _invalid(fault: dict[str, Any]) -> ApiError:
    """Without the input, which pydantic's own text repeats."""
    context = fault.get("ctx", {})
    if fault["type"] == "unsupported":
        return ApiError(400, f"{context['param']}: {fault['msg']}", "unsupported_parameter", context["param"])
    if fault["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {context['error']}.", "invalid_json")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"][1:])[1:] or None
    return ApiError(400, f"{param or 'The body'}: {fault['msg'].removeprefix('Value error, ')}", "invalid_value", param)


def add_handlers(app: Any) -> None:
    async def refused(request: Any, error: ApiError) -> Any:
        return error.response()

    async def invalid(request: Any, error: Any) -> Any:
        return _invalid(error.errors()[0]).response()

    async def misdirected(request: Any, error: Any) -> Any:
        message = f"{request.method} {request.url.path}: {error.detail}."
        if error.status_code == 404:
            message += " FastChat serves /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models."
        return ApiError(error.status_code, message).response(error.headers)

    app.add_exception_handler(ApiError, refused)
    app.add_exception_handler(RequestValidationError, invalid)
    app.add_exception_handler(HTTPException, misdirected)
