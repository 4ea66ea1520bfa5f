"""The types that host and service settings are made of."""

import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from gpufleet.agent.core.layout import MODELSCOPE
from gpufleet.agent.scripts.hub import ONLY_GGUF
from gpufleet.errors import suggest

HUGGINGFACE = "huggingface"
MAX_GPU_ID = 255


class Invalid(ValueError):
    """A bad value. `key` is its place below the setting that found it."""

    def __init__(self, message: str, fix: str, key: str = "") -> None:
        super().__init__(message)
        self.fix = fix
        self.key = key


def in_workspace(workspace: Path, path: str) -> Path:
    # Path.expanduser raises for a user that does not exist.
    return workspace / os.path.expanduser(path)


class Settings(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise Invalid("unknown key", suggest(str(key), cls.model_fields), key=str(key))
        return data


class SecretSource(Protocol):
    def read(self, workspace: Path) -> str:
        """What its host is to have. Raises Invalid."""


class Secret(Settings):
    """Where a secret is found on the control machine. The value itself is never kept in settings."""

    env: str | None = None
    file: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_source(cls, data: Any) -> Any:
        if not isinstance(data, dict) or len(data) != 1 or not all(data.values()):
            raise Invalid("a secret is not written in the inventory", 'Give {"env": "NAME"} or {"file": "PATH"}.')
        return data

    @property
    def source(self) -> str:
        if self.env and not (self.env.isidentifier() and (self.env.isupper() or len(self.env) < 20)):
            return 'the environment variable that "env" names'  # that may be the secret itself, given by a slip
        return self.file or f"the environment variable {self.env}"

    def text(self, workspace: Path) -> str:
        try:
            if self.file:
                value = in_workspace(workspace, self.file).read_text("utf-8-sig", errors="replace").strip()
            else:
                value = os.environ.get(self.env or "", "").strip()
        except OSError as error:
            raise Invalid(f"cannot read {self.source}: {error.strerror}", "Put the secret there.") from None
        if not value:
            raise Invalid(f"{self.source} is empty or not set", "Put the secret there.")
        return value

    def read(self, workspace: Path) -> str:
        value = self.text(workspace)
        if not re.fullmatch(r"[!-~]+", value):
            raise Invalid(f"{self.source} holds more than one word of ASCII", "Keep only the secret there, as UTF-8.")
        return value


def matching(pattern: str, fix: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise Invalid(f"{value!r} is not allowed", fix)
        return value

    return AfterValidator(check)


def whole_number(low: int, high: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", str(value)) or not low <= int(value) <= high:
            raise Invalid(f"{value!r} is not allowed", f"Give a whole number from {low} to {high}.")
        return int(value)

    return check


def _text(value: str) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise Invalid(
            "the value holds a character that no program can be given", "Remove the NUL or the broken character."
        )
    return value


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _address(value: str) -> str:
    try:
        return str(ipaddress.ip_address(value))
    except ValueError:
        if re.fullmatch(r"(?![\d.]+$)[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", value, re.ASCII):
            return value
    raise Invalid(f"{value!r} is no address", "Give an IP address or a host name, with no scheme or port.")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() in ("localhost", "localhost.localdomain", "ip6-localhost")


def is_wildcard(address: str) -> bool:
    return address in ("0.0.0.0", "::")


def with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def parse_gpus(value: Any) -> list[int | str]:
    """Ids and UUIDs from a list, or from text such as "0,3-7"."""
    fix = 'Give ids as nvidia-smi shows them: [3, 4], "3,4", "3-7", or UUIDs.'
    if isinstance(value, int):
        raise Invalid(f"{value} could be an id or a count", f'Write "gpus": [{value}], or "gpu_count": {value}.')
    if not isinstance(value, str | list | tuple | range) or not value:
        raise Invalid(f"{value!r} names no GPU", fix)
    found: list[int | str] = []
    for word in (str(item).strip() for item in (value.split(",") if isinstance(value, str) else value)):
        span = re.fullmatch(r"([0-9]{1,3})(?: *- *([0-9]{1,3}))?", word)
        if span and int(span[1]) <= int(span[2] or span[1]) <= MAX_GPU_ID:
            found += range(int(span[1]), int(span[2] or span[1]) + 1)
        elif re.fullmatch(r"GPU-[0-9a-fA-F-]{36}", word):
            found.append(f"GPU-{word[4:].lower()}")
        else:
            raise Invalid(f"{word!r} is no GPU id, range or UUID", fix)
    if len(set(found)) < len(found):
        raise Invalid("a GPU is named twice", "Name each once.")
    return found


Text = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_text)]
LocalPath = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Name = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}",
        "Use up to 100 letters, digits, _, . and -, and start with a letter or digit.",
    ),
]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "Name a variable with letters, digits and _.")]
Port = Annotated[int, BeforeValidator(whole_number(1024, 65535))]
Count = Annotated[int, BeforeValidator(whole_number(1, 256))]
Seconds = Annotated[int, BeforeValidator(whole_number(1, 86400))]
Address = Annotated[str, AfterValidator(_address)]
Gpus = Annotated[list[int | str], BeforeValidator(parse_gpus)]
ModelName = Annotated[
    Text,
    matching(r"/[^\n]+|\w[\w.-]*(/\w[\w.-]*)?", "Give a hub id such as lmsys/vicuna-7b-v1.5, or an absolute folder."),
]
Revision = Annotated[Text, matching(r"\w[\w./-]*", "Give a branch, a tag or a commit of the model's repository.")]


@dataclass(frozen=True)
class ModelRef:
    model: str
    revision: str
    source: str = HUGGINGFACE
    gguf: str | None = None
    """For a model in GGUF files: which of the repository's it is, or empty for the only one."""

    def verify(self) -> None:
        if not self.from_hub and self.source != HUGGINGFACE:
            raise Invalid("a folder on the host has no source", "Remove it, or give a hub id.", key="model_source")
        if not self.from_hub and self.revision != "main":
            raise Invalid("a folder on the host has no revision", "Remove it, or give a hub id.", key="revision")
        if self.source == MODELSCOPE and "/" not in self.model:
            fix = "Give OWNER/NAME, such as baichuan-inc/Baichuan2-13B-Chat."
            raise Invalid("an id on ModelScope has an owner", fix, key="model")

    @property
    def from_hub(self) -> bool:
        return not self.model.startswith("/")

    @property
    def id(self) -> str:
        """What hosts and bundles know it by. One name may be two models on the two hubs."""
        repository = self.model if self.source == HUGGINGFACE else f"{self.source}/{self.model}"
        return f"{repository}:{self.choice}" if self.choice and self.from_hub else repository

    @property
    def choice(self) -> str:
        return "" if self.gguf is None else self.gguf or ONLY_GGUF

    @property
    def label(self) -> str:
        if self.from_hub:
            return f"{self.id}@{self.revision}"
        # One folder may hold a model in both formats.
        return f"{self.model} (GGUF)" if self.choice and not self.model.endswith(".gguf") else self.model


class NamesModel(Settings):
    """The keys beside `model` that say where it comes from."""

    model_source: Literal["huggingface", "modelscope"] = "huggingface"
    revision: Revision = "main"

    @model_validator(mode="before")
    @classmethod
    def _default_branch(cls, data: Any) -> Any:
        on_modelscope = isinstance(data, dict) and data.get("model_source") == MODELSCOPE
        return {"revision": "master"} | data if on_modelscope else data

    def ref_to(self, model: str) -> ModelRef:
        return ModelRef(model, self.revision, self.model_source)
