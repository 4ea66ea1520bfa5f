"""Whether a model's answer is right. A deploy's gate judges on the host, and the checks by the same rules."""

from __future__ import annotations

import json
import math
import re
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ..core.common import HostError
from .web import Silent

if TYPE_CHECKING:
    from ..protocol.results import Embedding, Generation, Result, Sample

# Half precision on a GPU repeats to about four digits.
REPEAT_COSINE = 0.999
PROMPT_SHOWN = 200
EMBED_CHECK = "model.embeddings"


class ModelError(HostError):
    """An error of the model that came under HTTP 200."""


def is_sane(text: str, expect: str) -> bool:
    """NaN weights and broken copies between GPUs give one token over and over, or no letters at all."""
    squeezed = "".join(text.split())
    repeats = re.fullmatch(r"(.{1,20}?)\1{5,}", squeezed)
    return bool(re.search(r"[^\W_]", squeezed)) and not repeats and expect in text


def garbage(prompt: str, text: str) -> str:
    end = prompt if len(prompt) <= PROMPT_SHOWN else f"...{prompt[-PROMPT_SHOWN:]}"
    return f"answers with garbage: {end!r} was continued with {text!r}"


def stream_outcome(text: str, finish: str | None, failure: HostError | None = None) -> Generation:
    """The result of a stream that has given that text and finish_reason, and has ended or failed."""
    broke = failure.message if failure else None
    if broke is None and finish not in ("stop", "length"):
        broke = "the stream ended with no finish_reason"
    error = f"{broke}, after {text!r}" if broke and text else broke
    return {"text": text, "error": error, "silent": isinstance(failure, Silent)}


def text_fault(result: Generation, sample: Sample) -> str | None:
    """What is wrong with a generation, to follow the service's name. Raises Silent, since it may only be busy."""
    error = result.get("error")
    if error and result.get("silent"):
        raise Silent(error)
    if error:
        return f"does not finish a stream: {error}"
    return None if is_sane(result["text"], sample["expect"]) else garbage(sample["prompt"], result["text"])


def vector_fault(result: Embedding) -> str | None:
    return f"gives wrong embeddings: {result['fault']}" if result["fault"] else None


def wrong_answer(error: str, check: str) -> Result:
    """For a gate. Waiting would not fix it."""
    advice = f'If this model is right to, give it its own `sample`, or add "{check}" to ignore_checks'
    return {"error": f"{error}. {advice}", "patience": 0}


def holds_nan(text: str) -> bool:
    """As a JSON number, or as Python prints one."""
    constants: list[str] = []
    try:
        json.loads(text, parse_constant=constants.append)
    except ValueError:
        return bool(re.search(r"(?:^|[\[(,:=])\s*-?(?:nan|NaN)\s*(?:$|[\]),}])", text))
    return "NaN" in constants


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(first, second)) / (math.hypot(*first) * math.hypot(*second))


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, (int, float)) and math.isfinite(one) for one in value)


def judge_vectors(vectors: Any, again: Any, dimensions: int | None) -> Embedding:
    """Of a text, a like one and an unlike one, asked for twice. `fault` is None if they are right."""
    if not all(isinstance(batch, list) and len(batch) == 3 for batch in (vectors, again)):
        return {"fault": "three texts did not get three vectors"}
    if not all(_is_vector(vector) and any(vector) for vector in vectors + again):
        return {"fault": "a vector is all zeros, or holds NaN or infinity"}
    size = dimensions or len(vectors[0])
    for vector in vectors + again:
        if len(vector) != size:
            return {"fault": f"a vector has {len(vector)} values, and the model's size is {size}"}
    repeat = min(map(_cosine, vectors, again))
    like, unlike = _cosine(vectors[0], vectors[1]), _cosine(vectors[0], vectors[2])
    fault = None
    if repeat < REPEAT_COSINE:
        fault = f"the same text got two vectors, with a cosine of {repeat:.3f}"
    elif like - unlike < 1 - REPEAT_COSINE:
        fault = f"like texts (cosine {like:.3f}) are no nearer than unlike ones ({unlike:.3f})"
    return {"fault": fault, "size": size, "like": like, "unlike": unlike}


def ask_twice(ask: Callable[[float], Any], dimensions: int | None, timeout: float) -> Embedding:
    """Judge the vectors that `ask(seconds)` gets."""
    deadline = time.monotonic() + timeout
    vectors = ask(timeout)
    return judge_vectors(vectors, ask(max(1, deadline - time.monotonic())), dimensions)
