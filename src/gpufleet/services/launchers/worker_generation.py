"""FastChat's loop of generation, made to read a prompt as it is given, and to end and count rightly."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from fastchat.model.model_chatglm import generate_stream_chatglm, recover_message_list
from fastchat.serve import inference
from fastchat.utils import is_partial_stop

# What FastChat takes from its API and ignores.
SAMPLING = ("seed", "presence_penalty", "frequency_penalty", "logit_bias")
# The loop for ChatGLM3 takes each prompt for a chat, and fails on one that is none. It gets this in its place.
ONE_TURN = "<|user|>\n<|assistant|>"

_stock_processors = inference.prepare_logits_processor
# The loop asks for its processors in its first step, and tells nothing of the request.
_starting = threading.local()
inference.prepare_logits_processor = lambda *settings: _starting.sampler or _stock_processors(*settings)


class Sampler:
    """Chooses one request's tokens with a generator of its own, which other requests cannot disturb."""

    def __init__(self, params: dict[str, Any]) -> None:
        temperature, top_p = params.get("temperature", 1.0), params.get("top_p", 1.0)
        self.greedy = temperature < 1e-5 or top_p < 1e-8  # as in FastChat
        self.processors = _stock_processors(
            float(temperature), float(params.get("repetition_penalty", 1)), top_p, params.get("top_k", -1)
        )
        self.presence, self.frequency = params.get("presence_penalty") or 0, params.get("frequency_penalty") or 0
        self.bias = {int(token): bias for token, bias in (params.get("logit_bias") or {}).items()}
        self.generator = None if params.get("seed") is None else torch.Generator().manual_seed(params["seed"] % 2**64)
        self.offsets: Any = None
        self.chosen: set[int] = set()

    def __call__(self, tokens: Any, logits: Any) -> Any:
        """Scores of which the greatest is its choice."""
        if self.offsets is None:
            self.offsets = torch.zeros(logits.shape[-1])
            for token, bias in self.bias.items():
                self.offsets[token : token + 1] = bias  # one beyond the vocabulary is never chosen anyway
        scores = self.processors(tokens if tokens is None else tokens.cpu(), logits.float().cpu() + self.offsets)
        drawn = scores.argmax() if self.greedy else torch.multinomial(scores.softmax(-1), 1, generator=self.generator)
        token = int(drawn)
        self.offsets[token] -= self.frequency + self.presence * (token not in self.chosen)
        self.chosen.add(token)
        return torch.zeros_like(scores).index_fill(1, torch.tensor([token]), 1)


class RequestTokenizer:
    """The model's tokenizer, as one request needs it."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool, stop_ids: list[int]) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self.options = {} if add_special_tokens else {"add_special_tokens": False}
        self.plain_prompt: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def __call__(self, *texts: Any, **options: Any) -> Any:
        return self.tokenizer(*texts, **options | self.options)

    def build_chat_input(self, **chat: Any) -> Any:
        if self.plain_prompt is None:
            return self.tokenizer.build_chat_input(**chat)
        return self([self.plain_prompt], return_tensors="pt")

    def decode(self, tokens: Any, **options: Any) -> Any:
        if isinstance(tokens, list) and tokens and tokens[-1] in self.stop_ids:  # not each is marked as special
            tokens = tokens[:-1]
        # FastChat forces it, which turns "from . import" into "from. import".
        options.pop("clean_up_tokenization_spaces", None)
        return self.tokenizer.decode(tokens, **options)


def _before_stop(text: str, stops: list[str]) -> str | None:
    """The text up to the earliest of the stops, if it has one."""
    found = [place for place in map(text.find, stops) if place >= 0]
    return text[: min(found)] if found else None


def _ended(frames: Iterator[Any], stops: list[str], limit: int | None) -> Iterator[Any]:
    """ChatGLM's loop reads no stops, and takes each end for the model's own."""
    for frame in frames:
        if (text := _before_stop(frame["text"], stops)) is not None:
            yield frame | {"text": text, "finish_reason": "stop"}
            return
        if frame["finish_reason"]:
            yield frame | {"finish_reason": "length" if frame["usage"]["completion_tokens"] == limit else "stop"}
        elif not any(is_partial_stop(frame["text"], stop) for stop in stops):
            yield frame


class Generator:
    """In the place of a worker's generate_stream_func. Some families have a loop of their own."""

    def __init__(self, loop: Any, prompter: Any) -> None:
        self.loop, self.prompter = loop, prompter
        self.is_common = loop is inference.generate_stream
        self.sampling = SAMPLING if self.is_common else ()

    def __call__(self, model: Any, tokenizer: Any, params: Any, device: str, context: int, every: int) -> Iterator[Any]:
        stop_ids = [*(params.get("stop_token_ids") or []), *self.prompter.stop_ids]
        params, special = params | {"stop_token_ids": stop_ids}, params.get("add_special_tokens", True)
        mended = RequestTokenizer(tokenizer if special else self.prompter.tokenizer, special, stop_ids)
        stop = params.get("stop") or []
        stops = [] if params.get("echo", True) else [stop] if isinstance(stop, str) else stop
        if self.loop is generate_stream_chatglm:
            stop_ids.append(tokenizer.eos_token_id)  # it would show that one
            if "chatglm3" in str(type(model)).lower() and not recover_message_list(params["prompt"]):
                mended.plain_prompt, params = params["prompt"], params | {"prompt": ONE_TURN}
            frames = self.loop(model, mended, params, device, context, every)
            yield from _ended(frames, stops, params.get("max_new_tokens"))
            return
        if not self.is_common:
            yield from self.loop(model, tokenizer if special else mended, params, device, context, every)
            return
        _starting.sampler = None
        if params.get("seed") is not None or any(params.get(name) for name in SAMPLING):
            _starting.sampler, params = Sampler(params), params | {"temperature": 0}
        # It would drop the first token of a prompt whose answer may fill the context.
        for frame in self.loop(model, mended, params, device, context + 1, every):
            # It cuts at the last match of the first stop that it finds.
            if (text := _before_stop(frame["text"], stops)) is not None:
                frame["text"] = text
                frame["finish_reason"] = frame["finish_reason"] and "stop"
            # It reports the index of the last token.
            frame["usage"]["completion_tokens"] += 1
            frame["usage"]["total_tokens"] += 1
            yield frame
