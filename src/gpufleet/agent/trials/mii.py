"""Calls to DeepSpeed-MII's REST gateway. /healthz proves nothing more: it answers with no model behind it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.common import HostError
from .judging import text_fault, wrong_answer
from .web import CALL_SECONDS, TOKENS, answers, fetch, parse

if TYPE_CHECKING:
    from ..protocol.results import Generation, Result


def generate(url: str, prompt: str, timeout: float) -> Generation:
    body = {"prompts": [prompt], "max_new_tokens": TOKENS, "do_sample": False}
    reply = parse(url, *fetch(url, timeout, "POST", body))
    try:
        text, finish = reply[0]["generated_text"], reply[0]["finish_reason"]
    except (LookupError, TypeError):
        raise HostError(f"{url} gave no generated text: {str(reply)[:200]}") from None
    if finish not in ("stop", "length"):
        raise HostError(f"the generation ended with {finish!r}, after {text!r}")
    return {"text": text}


def examine(url: str, health_url: str, prompt: str, timeout: float) -> Generation:
    """Another program on the port gets no prompt."""
    try:
        answers(health_url, CALL_SECONDS, [200])
        return generate(url, prompt, timeout)
    except HostError as failure:  # its ranks compute, and not the process on its port
        return {"error": failure.message, "busy": None}


def ready(url: str, prompt: str, expect: str, timeout: float) -> Result:
    """An error is tried again, since the gateway is up before its ranks."""
    fault = text_fault(generate(url, prompt, timeout), {"prompt": prompt, "expect": expect})
    return wrong_answer(f"MII {fault}", "mii.generate") if fault else {}
