"""The web UI's chats, prompted by the worker's template. FastChat's guesses one from the name that is served."""

import ast
import inspect
import json
from collections.abc import Iterator
from typing import Any

import requests
from fastchat.constants import WORKER_API_TIMEOUT
from fastchat.serve import gradio_web_server as ui

CONNECT_SECONDS = 3
MOST_PICKS = 5
_stock_stream = ui.model_worker_stream_iter


def _post(url: str, body: Any, **options: Any) -> Any:
    return requests.post(url, json=body, timeout=(CONNECT_SECONDS, WORKER_API_TIMEOUT), **options)


def _prompted(model: str, worker: str, messages: list[dict[str, str]]) -> tuple[str, Any]:
    """The first worker that answers, and its reply."""
    tried: list[str] = []
    while True:
        try:
            return worker, _post(f"{worker}/gpufleet/prompt", {"messages": messages})
        except requests.ConnectionError:
            tried.append(worker)
            picked = _post(f"{ui.controller_url}/get_worker_address", {"model": model, "exclude": tried})
            worker = picked.json()["address"]
            if not worker or len(tried) == MOST_PICKS:
                raise


def _stream(conv: Any, model: str, worker: str, guessed: str, *settings: Any) -> Iterator[Any]:
    # Before `offset` are the examples of the guessed template, and the last message is the answer's place.
    turns = enumerate(conv.messages[conv.offset : -1])
    messages = [{"role": ("user", "assistant")[number % 2], "content": text or ""} for number, (_, text) in turns]
    worker, reply = _prompted(model, worker, messages)
    if reply.status_code == 404:  # a stock worker, or one of an earlier release
        yield from _stock_stream(conv, model, worker, guessed, *settings)
        return
    prompt = reply.json()
    if prompt.get("error_code"):
        yield prompt
        return
    params = dict(zip(("temperature", "repetition_penalty", "top_p", "max_new_tokens"), settings, strict=False))
    params |= {"model": model, "echo": False, **prompt["params"]}
    with _post(f"{worker}/worker_generate_stream", params, stream=True) as response:
        yield from map(json.loads, filter(None, response.iter_lines(delimiter=b"\0")))


def run() -> None:
    ui.model_worker_stream_iter = _stream
    # Its start is no function, and running the module again would undo the line above.
    main = ast.parse(inspect.getsource(ui)).body[-1]
    assert isinstance(main, ast.If)
    exec(compile(ast.Module(main.body, []), ui.__file__, "exec"), vars(ui))
