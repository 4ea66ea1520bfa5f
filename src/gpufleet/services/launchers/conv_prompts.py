"""A prompt by one of FastChat's conversation templates."""

from itertools import groupby
from typing import Any


def prompt_by(conv: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a generation, for `messages` or for a finished `prompt`."""
    stop = [conv.stop_str] if isinstance(conv.stop_str, str) else list(conv.stop_str or [])
    ends = {"stop": stop, "stop_token_ids": list(conv.stop_token_ids or [])}
    if "messages" not in given:
        return {"prompt": given["prompt"], **ends}
    conv = conv.copy()
    # These templates have one system message, take turns to alternate, and read an empty one as the model's cue.
    if system := [message["content"] for message in given["messages"] if message["role"] == "system"]:
        conv.set_system_message("\n\n".join(system))
    turns = [message for message in given["messages"] if message["role"] != "system" and message["content"]]
    for role, messages in groupby(turns, lambda message: message["role"]):
        conv.append_message(conv.roles[role == "assistant"], "\n\n".join(message["content"] for message in messages))
    conv.append_message(conv.roles[1], None)
    return {"prompt": conv.get_prompt(), **ends}
