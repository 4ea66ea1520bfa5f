"""Whether a model's answer is right. A deploy's gate judges on the host, and the checks by the same rules."""

from __future__ import annotations

import json
import math
import re
from typing import Any, Sequence

from ..core.common import Json

# Half precision on a GPU repeats to about four digits.
REPEAT_COSINE = 0.999
PROMPT_SHOWN = 200


def is_sane(text: str, expect: str) -> bool:
    """NaN weights and broken copies between GPUs give one token over and over, or no letters at all."""
    squeezed = "".join(text.split())
    repeats = re.fullmatch(r"(.{1,20}?)\1{5,}", squeezed)
    return bool(re.search(r"[^\W_]", squeezed)) and not repeats and expect in text


def garbage(prompt: str, text: str) -> str:
    end = prompt if len(prompt) <= PROMPT_SHOWN else f"...{prompt[-PROMPT_SHOWN:]}"
    return f"answers with garbage: {end!r} was continued with {text!r}"


def wrong_answer(error: str, check: str) -> Json:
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


def judge_vectors(vectors: Any, again: Any, dimensions: int | None) -> Json:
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
