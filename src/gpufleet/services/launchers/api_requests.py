"""What the API takes. FastChat drops the fields that it does not know, and answers as if they had not been sent."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

NO_TOOLS = "FastChat cannot call tools"
NO_FORMAT = "FastChat cannot hold an answer to JSON, a schema or a grammar"
ONLY_TEXT = "FastChat takes and gives only text"
# Of FastChat's /v1/completions, and OpenAI's.
COMPLETION_TOKENS = 16
# OpenAI's limits.
MOST_CHOICES, MOST_TEXTS = 128, 2048


def unsupported(param: str, reason: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{reason}", {"reason": reason, "param": param})


def _refused(reason: str, *harmless: object) -> Callable[[Any], str | None]:
    return lambda value: reason if value and value not in harmless else None


# The fields that would change the answer, and why each value cannot be honoured. All other unknown fields are hints.
REFUSALS = {
    "tool_choice": _refused(f'{NO_TOOLS}. Leave it out, or send "none".', "none", "auto"),
    "function_call": _refused(f'{NO_TOOLS}. Leave it out, or send "none".', "none", "auto"),
    "response_format": _refused(f"{NO_FORMAT}. Leave it out, and ask for the format in the prompt.", {"type": "text"}),
    **{
        name: _refused(f"{NO_FORMAT}. Leave it out.")
        for name in (
            "guided_regex",
            "guided_choice",
            "guided_grammar",
            "structured_outputs",
            "grammar",
            "regex",
            "ebnf",
        )
    },
    # The empty schema asks for any JSON.
    **dict.fromkeys(("guided_json", "json_schema"), lambda _: f"{NO_FORMAT}. Leave it out."),
    "stop_token_ids": _refused("FastChat's API takes no token ids. Use stop."),
    "min_p": _refused("FastChat does not sample by min_p. Use top_p or top_k."),
    "modalities": _refused(f'{ONLY_TEXT}. Send ["text"].', ["text"]),
    "audio": _refused(f"{ONLY_TEXT}. Leave it out."),
    "web_search_options": lambda _: "FastChat cannot search the web. Leave it out.",
    "moderation": _refused("FastChat's API does not moderate. Leave it out."),
    "reasoning_effort": _refused("FastChat cannot steer a model's reasoning. Leave it out.", "none"),
    "chat_template_kwargs": _refused("FastChat passes no variables to a chat template. Leave it out."),
    "top_logprobs": _refused("FastChat gives no alternative tokens. Leave it out."),
    "suffix": _refused("FastChat cannot fill in the middle of a text. Leave it out."),
    "best_of": _refused("FastChat cannot rank completions. Use n.", 1),
    "use_beam_search": _refused("FastChat has no beam search. Leave it out."),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _texts(value: Any) -> Any:
    # FastChat would download OpenAI's vocabulary, and read them by that.
    if isinstance(value, list) and any(isinstance(item, int | list) for item in value):
        raise ValueError("FastChat takes no token ids. Send text (in LangChain: check_embedding_ctx_length=False).")
    return _as_list(value)


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind not in ("text", "refusal"):
        raise unsupported("messages", f"{ONLY_TEXT}. Leave out the part of type {kind!r}.")
    if kind not in ("text", "refusal") or not isinstance(text := part.get(kind), str):
        raise ValueError('Each part must be {"type": "text", "text": "..."}.')
    return text


def _joined(content: Any) -> Any:
    return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


Texts = Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS), BeforeValidator(_texts)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Positive = Annotated[int, Field(ge=1)]


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _checked(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("It must be a JSON object, sent with Content-Type: application/json.")
        json.dumps(data, ensure_ascii=False).encode()  # half a surrogate pair is valid JSON, and no tokenizer takes it
        given = {name: value for name, value in data.items() if value is not None}
        for name, refusal in REFUSALS.items():
            if name in given and (reason := refusal(given[name])):
                raise unsupported(name, reason)
        for offer, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            if given.get(offer) and given.get(choice) != "none":
                raise unsupported(offer, f'{NO_TOOLS}. Leave them out, or send "{choice}": "none".')
        return given


class Message(BaseModel):
    role: Annotated[
        Literal["system", "developer", "user", "assistant"],
        AfterValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _plain(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError('Each message must be {"role": "...", "content": "..."}.')
        if data.get("role") in ("tool", "function") or data.get("tool_calls") or data.get("function_call"):
            raise unsupported("messages", f"{NO_TOOLS}. Leave out their calls and results, or retell them as text.")
        if data.get("audio"):
            raise unsupported("messages", f"{ONLY_TEXT}. Leave out the audio.")
        if data.get("role") == "assistant" and data.get("content") is None:
            return data | {"content": data.get("refusal") or ""}
        return data


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generation(Body):
    """The defaults are FastChat's."""

    model: str
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    repetition_penalty: Annotated[float, Field(ge=1, le=100)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def sampling(self) -> dict[str, Any]:
        """As a worker takes it."""
        return self.model_dump(include={"model", "temperature", "top_p", "top_k", "repetition_penalty"})

    def extra_sampling(self) -> dict[str, Any]:
        """What FastChat's own workers ignore."""
        names = {"seed", "presence_penalty", "frequency_penalty", "logit_bias"}
        return self.model_dump(include=names, exclude_defaults=True)


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    raw: str | None = None
    """FastChat takes a text for `messages`, as a prompt with no template."""

    @model_validator(mode="before")
    @classmethod
    def _of_chat(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("logprobs"):
            raise unsupported("logprobs", "FastChat gives none for a chat. Leave it out, or use /v1/completions.")
        if isinstance(text := data.get("messages"), str):
            return data | {"raw": text, "messages": [{"role": "user", "content": text}]}
        return data | {"raw": None}

    def inputs(self) -> list[dict[str, Any]]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return [{"messages": messages} if self.raw is None else {"prompt": self.raw}]

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"echo": False}


def _no_alternatives(count: int) -> int:
    if count > 1:
        raise unsupported("logprobs", "FastChat gives no alternative tokens. Send 0 or 1, for those that were chosen.")
    return count


class Completion(Generation):
    prompt: Texts
    max_tokens: Positive | None = COMPLETION_TOKENS
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0), AfterValidator(_no_alternatives)] | None = None

    def inputs(self) -> list[dict[str, Any]]:
        return [{"prompt": text} for text in self.prompt]

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"echo": self.echo, "logprobs": self.logprobs}


class Embeddings(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
