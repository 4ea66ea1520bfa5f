"""A controller that checks its workers. FastChat's hands out a dead one for up to three minutes."""

import asyncio
import copy
import json
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from fastapi import Request
from fastchat.serve.controller import Controller as Stock

INTERVAL_SECONDS, ANSWER_SECONDS = 2, 4
# Workers leave calls with this query out of their logs.
STATUS_ROUTE = "/worker_get_status?health"


class Controller(Stock):  # type: ignore[misc]
    """A worker that fails a check stays registered, but is not listed until it passes one.

    A check says only whether it answers. Its models change as in FastChat, so no check can undo a drain.
    """

    def __init__(self, dispatch_method: str) -> None:
        super().__init__(dispatch_method)
        self.started = time.monotonic()
        self.session: Any = None

    def _among(self, silent: bool, exclude: Collection[str] = ()) -> Any:
        """This controller, with only those workers. Their queues are shared."""
        view, workers = copy.copy(self), list(self.worker_info.items())  # a thread removes those that expire
        view.worker_info = {url: info for url, info in workers if _is_silent(info) == silent and url not in exclude}
        return view

    def list_models(self) -> Any:
        return Stock.list_models(self._among(silent=False))

    def list_language_models(self) -> Any:
        return Stock.list_language_models(self._among(silent=False))

    def list_multimodal_models(self) -> Any:
        return Stock.list_multimodal_models(self._among(silent=False))

    def get_worker_address(self, model_name: str, exclude: Collection[str] = ()) -> Any:
        """A silent worker is the last resort: it may only be busy, or be cut off from this host alone."""
        pick = Stock.get_worker_address
        return pick(self._among(False, exclude), model_name) or pick(self._among(True, exclude), model_name)

    async def pick(self, request: Request) -> Any:
        asked = await request.json()
        return {"address": self.get_worker_address(asked["model"], asked.get("exclude", ()))}

    async def workers(self) -> Any:
        """FastChat lists models, but has no way to ask who is registered."""
        listed, silent = (
            {url: info.model_names for url, info in self._among(flag).worker_info.items()} for flag in (False, True)
        )
        return {"workers": listed, "silent": silent, "uptime": time.monotonic() - self.started}

    async def _check(self, url: str, info: Any) -> Any:
        """The verdict goes on the registration, so a worker that registers meanwhile starts afresh."""
        try:
            async with self.session.post(url + STATUS_ROUTE) as response:
                status = json.loads(await response.read())
            models = status["model_names"]
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            if info.model_names and not _is_silent(info):
                print(f"Get status fails: {url}, {error!r}. It is off the list until it answers")
            info.silent = True
            return None
        if info.model_names and _is_silent(info):
            print(f"{url} answers again")
        info.silent = False
        return models

    async def refresh(self) -> None:
        """FastChat asks one worker at a time, serves nothing meanwhile, and forgets one that is slow."""

        async def one(url: str, info: Any) -> None:
            if not _is_silent(info) and (models := await self._check(url, info)) is not None:
                info.model_names = models
            elif not info.check_heart_beat and self.worker_info.get(url) is info:  # nothing else would remove it
                self.remove_worker(url)

        await asyncio.gather(*(one(url, info) for url, info in list(self.worker_info.items())))

    async def _watch(self) -> None:
        checks: dict[str, asyncio.Task[Any]] = {}
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            checks = {url: check for url, check in checks.items() if not check.done()}
            for url, info in list(self.worker_info.items()):
                if url not in checks:
                    checks[url] = asyncio.create_task(self._check(url, info))

    @asynccontextmanager
    async def watching(self, app: Any) -> AsyncIterator[None]:
        # With a limit on connections, silent workers would use up the time of the others.
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=ANSWER_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as self.session:
            watch = asyncio.create_task(self._watch())
            yield
            watch.cancel()

    def mount(self, app: Any) -> None:
        own = {"/get_worker_address": self.pick, "/refresh_all_workers": self.refresh}
        app.router.routes[:] = [route for route in app.router.routes if route.path not in own]
        for path, handler in own.items():
            app.post(path)(handler)
        app.get("/gpufleet/workers")(self.workers)
        app.router.lifespan_context = self.watching


def _is_silent(info: Any) -> bool:
    return getattr(info, "silent", False)
