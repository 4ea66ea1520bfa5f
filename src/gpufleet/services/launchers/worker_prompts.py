"""How a worker turns a chat into a prompt. The API has no tokenizer, and the web UI guesses by the served name."""

import sys
from pathlib import Path
from typing import Any

from conv_prompts import prompt_by  # type: ignore[import-not-found]
from fastchat.constants import ErrorCode
from template_choice import GENERIC  # type: ignore[import-not-found]
from transformers import AutoTokenizer

QUESTION, ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply."}


class Prompter:
    """By the model's own chat template, unless FastChat's is `named` in the inventory or `made_for` this model."""

    def __init__(self, worker: Any, named: bool, made_for: bool, required: bool) -> None:
        self.conv, self.tokenizer, self.context_length = worker.conv, worker.tokenizer, worker.context_len
        self.count_token = worker.count_token
        folder = Path(getattr(self.tokenizer, "name_or_path", ""))
        separate = folder / "chat_template.jinja"
        has_own = bool(getattr(self.tokenizer, "chat_template", None)) or separate.exists()
        wanted = required or (has_own and not named and not made_for)
        if wanted and has_own:
            # FastChat's loaders change the special tokens of theirs, which the template writes.
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
            # transformers 4.44 does not read that file.
            self.tokenizer.chat_template = self.tokenizer.chat_template or separate.read_text(encoding="utf-8")
        self.fault = self._fault(has_own) if wanted else None
        if required and self.fault:
            sys.exit(f"gpufleet: refusing {folder}: {self.fault}. Set conv_template to one of FastChat's, or remove it")
        self.own = wanted and not self.fault

        self.description = "the model's own chat template" if self.own else f"FastChat's template {self.conv.name}"
        if not has_own and not named and self.conv.name in GENERIC:
            self.description += ", since the model has none"
        elif has_own and not wanted and not named:
            self.description += ", and not the model's own"
        eos = getattr(getattr(worker.model, "generation_config", None), "eos_token_id", None)
        self.stop_ids = [eos] if isinstance(eos, int) else list(eos or [])
        if self.own:
            self.stop_ids += self._end_of_turn()

    def _render(self, messages: list[dict[str, str]], cue: bool = True) -> Any:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue)

    def _fault(self, has_own: bool) -> str | None:
        if not has_own:
            return "the model has no chat template"
        try:
            shown = QUESTION["content"] in self._render([QUESTION])
        except Exception as error:  # a template is a program
            return f"the model's chat template fails on a plain question ({type(error).__name__}: {error})"
        return None if shown else "the model's chat template leaves out a plain question"

    def _end_of_turn(self) -> list[int]:
        """The marker that the template puts after an answer. Many a generation_config.json lacks it."""
        try:
            _, found, after = self._render([QUESTION, ANSWER], cue=False).rpartition(ANSWER["content"])
        except Exception:
            return []
        markers = {text: number for text, number in self.tokenizer.get_added_vocab().items() if text.strip()}
        return [number for text, number in markers.items() if found and after.lstrip().startswith(text)]

    def _params(self, given: dict[str, Any]) -> Any:
        if not self.own:
            return prompt_by(self.conv, given)
        if "messages" not in given:
            return {"prompt": given["prompt"], "stop": []}
        # The template writes its own BOS, if the model has one.
        return {"prompt": self._render(given["messages"]), "stop": [], "add_special_tokens": False}

    def prompt(self, given: dict[str, Any]) -> Any:
        """Of `messages` or a `prompt`: the `params` of its generation, its `tokens`, and the `context_length`."""
        try:
            params = self._params(given)
            if params.get("add_special_tokens", True):
                tokens = self.count_token(params)["count"]
            else:
                tokens = len(self.tokenizer(params["prompt"], add_special_tokens=False).input_ids)
        except Exception as error:  # templates refuse by raising, some by accident
            what = "template refuses these messages" if "messages" in given else "tokenizer refuses this prompt"
            return {"error_code": ErrorCode.VALIDATION_TYPE_ERROR, "text": f"The model's {what}: {error}"}
        return {"params": params, "tokens": tokens, "context_length": self.context_length}
