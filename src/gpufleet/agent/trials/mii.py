"""Calls to DeepSpeed-MII's REST gateway. /healthz proves nothing more: it answers with no model behind it."""

from __future__ import annotations

from ..core.common import HostError, Json
from .judging import garbage, is_sane, wrong_answer
from .web import CALL_SECONDS, TOKENS, answers, fetch, parse


def generate(url: str, prompt: str, timeout: float) -> Json:
    body = {"prompts": [prompt], "max_new_tokens": TOKENS, "do_sample": False}
    reply = parse(url, *fetch(url, timeout, "POST", body))
    try:
        text, finish = reply[0]["generated_text"], reply[0]["finish_reason"]
    except (LookupError, TypeError):
        raise HostError(f"{url} gave no generated text: {str(reply)[:200]}") from None
    if finish not in ("stop", "length"):
        raise HostError(f"the generation ended with {finish!r}, after {text!r}")
    return {"text": text}


def examine(url: str, health_url: str, prompt: str, timeout: float) -> Json:
    """Another program on the port gets no prompt."""
    answers(health_url, CALL_SECONDS, [200])
    return generate(url, prompt, timeout)


def ready(url: str, prompt: str, expect: str, timeout: float) -> Json:
    """An error is tried again, since the gateway is up before its ranks."""
    text = generate(url, prompt, timeout)["text"]
    return {} if is_sane(text, expect) else wrong_answer(f"it {garbage(prompt, text)}", "mii.generate")
