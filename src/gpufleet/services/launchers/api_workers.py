"""The API's calls to the controller and to workers. A request whose worker is lost goes to another."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from api_errors import ApiError  # type: ignore[import-not-found]
from conv_prompts import prompt_by  # type: ignore[import-not-found]
from fastchat.constants import SERVER_ERROR_MSG, WORKER_API_TIMEOUT, ErrorCode
from fastchat.conversation import Conversation

T = TypeVar("T")

CONNECT_SECONDS = 3
# For its status. A slower worker is passed over, and waited for only if there is no other.
STATUS_SECONDS, PATIENT_SECONDS = 3, 30
# FastChat's, for a whole answer.
ANSWER_SECONDS = 3 * 3600
# A host whose kernel acknowledges nothing for this long is gone. That of a busy worker still does.
HOST_SILENCE_SECONDS = 15
MOST_PICKS = 20
# A request may be what kills its worker, so it must not reach them all.
MOST_LOSSES = 2
# For this long after its last worker, a model is unavailable and not unknown.
REMEMBERED_SECONDS = 600
CLIENT_FAULTS = {ErrorCode.VALIDATION_TYPE_ERROR, ErrorCode.INVALID_MODEL, ErrorCode.PARAM_OUT_OF_RANGE}


class Lost(Exception):
    """The connection failed."""


class Slow(Lost):
    """It took the call, and did not answer in time."""


def _watched_socket(address: Any) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 3)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, HOST_SILENCE_SECONDS * 1000)
    return made


@asynccontextmanager
async def _posted(url: str, body: object, seconds: float) -> AsyncIterator[Any]:
    timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS, sock_connect=CONNECT_SECONDS, sock_read=seconds)
    connector = aiohttp.TCPConnector(socket_factory=_watched_socket)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session,
            session.post(url, json=body) as response,
        ):
            yield response
    except aiohttp.SocketTimeoutError:
        raise Slow(f"it was silent for {seconds} s") from None
    except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
        raise Lost(f"{type(error).__name__}: {error}") from None


def _parsed(text: bytes) -> Any:
    return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN, but a worker's logprobs may


async def _post(url: str, body: object = None, seconds: float = PATIENT_SECONDS) -> Any:
    async with _posted(url, body, seconds) as response:
        return _parsed(await response.read())


def _checked(reply: Any) -> Any:
    """Workers send their errors under HTTP 200."""
    if (code := reply.get("error_code")) in CLIENT_FAULTS:
        raise ApiError(400, reply["text"], "invalid_value")
    if code:
        print(f"a worker failed: {json.dumps(reply)}")
        cause = reply["text"].removeprefix(SERVER_ERROR_MSG).strip()  # which blames the network for everything
        raise ApiError(502, f"The model's worker failed: {cause}", "worker_error")
    return reply


@dataclass
class Worker:
    url: str
    status: dict[str, Any]

    async def call(self, route: str, body: object, seconds: float = ANSWER_SECONDS) -> Any:
        return _checked(await _post(f"{self.url}/{route}", body, seconds))

    async def prompt(self, model: str, given: dict[str, Any]) -> Any:
        """Of `messages` or a `prompt`: the `params` of its generation, its `tokens`, and the `context_length`."""
        if "template" in self.status:
            return await self.call("gpufleet/prompt", given, PATIENT_SECONDS)
        # A stock worker, or one of an earlier release, leaves the prompt to its callers.
        asked = {"model": model}
        conv = (await self.call("worker_get_conv_template", asked, PATIENT_SECONDS))["conv"]
        params = prompt_by(Conversation(**conv), given)
        counted = await self.call("count_token", asked | {"prompt": params["prompt"]}, PATIENT_SECONDS)
        return {"params": params, "tokens": counted["count"]} | await self.call("model_details", asked, PATIENT_SECONDS)

    async def stream(self, params: dict[str, Any]) -> AsyncGenerator[Any]:
        """Each frame has all the text so far. The last has a finish_reason."""
        async with _posted(f"{self.url}/worker_generate_stream", params, ANSWER_SECONDS) as response:
            rest, last = b"", {}
            while block := await _next_block(response):
                *frames, rest = (rest + block).split(b"\0")
                for frame in filter(None, frames):
                    yield (last := _checked(_parsed(frame)))
        if not last.get("finish_reason"):
            raise Lost("its stream ended before the answer did")


async def _next_block(response: Any) -> Any:
    try:
        return await asyncio.wait_for(response.content.readany(), WORKER_API_TIMEOUT)
    except TimeoutError:
        message = f"The model's worker sent nothing for {WORKER_API_TIMEOUT} s (FASTCHAT_WORKER_API_TIMEOUT)."
        raise ApiError(504, message, "worker_timeout") from None


class Pool:
    """The workers of one controller."""

    def __init__(self, controller_url: str) -> None:
        self.controller_url = controller_url
        self.last_served: dict[str, float] = {}

    async def _ask(self, route: str, body: object = None) -> Any:
        try:
            return await _post(f"{self.controller_url}/{route}", body)
        except Lost as error:
            print(f"no controller at {self.controller_url}: {error}")
            raise ApiError(503, "The API cannot reach its controller. Try again soon.", "no_controller") from None

    async def models(self) -> list[str]:
        names = sorted((await self._ask("list_models"))["models"])
        self.last_served |= dict.fromkeys(names, time.monotonic())
        return names

    async def missing(self, model: str) -> Any:
        """The error for a model that no worker took."""
        names = await self.models()
        lately = model in self.last_served and time.monotonic() - self.last_served[model] < REMEMBERED_SECONDS
        if lately or not names:
            print(f"No available worker for {model!r}")
            return ApiError(503, f"No worker of the model {model!r} is available. Try again soon.", "no_worker")
        message = f"The model {model!r} does not exist. These do: {', '.join(names)}."
        return ApiError(404, message, "model_not_found", "model")

    async def _picks(self, model: str) -> AsyncIterator[str]:
        tried: list[str] = []
        for _ in range(MOST_PICKS):
            # A stock controller ignores `exclude`, but counts each pick in that worker's queue, and so moves on.
            url = (await self._ask("get_worker_address", {"model": model, "exclude": tried}))["address"]
            if not url:
                return
            self.last_served[model] = time.monotonic()
            if url not in tried:
                tried.append(url)
                yield url

    async def _answering(self, model: str) -> AsyncIterator[Worker]:
        slow = []

        async def serving(url: str, seconds: float) -> Worker | None:
            try:
                status = await _post(f"{url}/worker_get_status", None, seconds)
            except Lost as error:
                print(f"Get status fails: {url}, {error}")
                if isinstance(error, Slow):
                    slow.append(url)
                return None
            # Since it registered, it may have begun to drain, or another program may have taken its port.
            return Worker(url, status) if isinstance(status, dict) and model in status.get("model_names", ()) else None

        async for url in self._picks(model):
            if worker := await serving(url, STATUS_SECONDS):
                yield worker
        if slow and (worker := await serving(slow[0], PATIENT_SECONDS)):
            yield worker

    async def run(self, model: str, work: Callable[[Worker], Awaitable[T]]) -> T:
        """`work` must send the client nothing, since it may be begun again."""
        losses = 0
        async for worker in self._answering(model):
            try:
                return await work(worker)
            except Lost as error:
                print(f"lost the worker {worker.url}: {error}")
                if (losses := losses + 1) == MOST_LOSSES:
                    message = f"The connections to {losses} workers of {model!r} broke during this request."
                    raise ApiError(502, message, "worker_lost") from None
        raise await self.missing(model)
