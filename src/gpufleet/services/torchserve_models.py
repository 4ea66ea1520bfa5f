"""TorchServe's models, as the inventory has them."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from packaging.requirements import Requirement
from pydantic import JsonValue, PlainValidator, model_validator

from gpufleet.agent.protocol.results import PredictionRequest
from gpufleet.errors import suggest
from gpufleet.services.archives import Archive, local_file, local_files, requirements_in, settings_in
from gpufleet.services.requirements import parse_requirement, read_requirements
from gpufleet.services.torchserve_config import (
    MOST_WORKERS,
    Config,
    WorkerRange,
    Workers,
    config_mistakes,
    count,
    meant_key,
    merged,
)
from gpufleet.settings import (
    Gpus,
    Invalid,
    LocalPath,
    ModelName,
    ModelRef,
    NamesModel,
    Seconds,
    Settings,
    Text,
    in_workspace,
)

BUILT_VERSION = "1.0"
REQUIREMENTS_FORMS = 'Give a list, such as ["einops", "timm>=1.0"], or the path of a requirements.txt.'
OWN_HANDLERS = (
    "base_handler",
    "dali_image_classifier",
    "image_classifier",
    "image_segmenter",
    "object_detector",
    "text_classifier",
    "vllm_handler",
)


# What goes into an archive, and so cannot be given for a finished one.
PARTS = ("handler", "serialized_file", "model_file", "extra_files", "model", "model_source", "revision")


def _requirements(value: Any) -> str | list[str]:
    if isinstance(value, str | Path) and re.fullmatch(r"[^\0\n<>=]+", str(value)):
        return str(value)
    if not isinstance(value, list | tuple) or not all(isinstance(one, str) for one in value):
        raise Invalid("it is no list of packages, and no path", REQUIREMENTS_FORMS)
    if len(value) == 1 and value[0].endswith(".txt"):
        return _requirements(value[0])
    return [str(parse_requirement(one)) for one in value]


class Sample(Settings):
    """A request that the model must answer."""

    text: Text | None = None
    file: LocalPath | None = None
    data: JsonValue = None
    expect: Text = ""
    timeout: Seconds = 60

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_body(self) -> Self:
        if [self.text, self.file, self.data].count(None) != 2:
            raise Invalid("a sample has one body", "Give one of text, file, or data (which is sent as JSON).")
        return self

    def to_json(self, workspace: Path) -> PredictionRequest:
        judging: PredictionRequest = {"expect": self.expect, "refuse_nan": True, "timeout": self.timeout}
        if self.data is not None:
            return {"json": self.data, **judging}
        try:
            body = in_workspace(workspace, self.file).read_bytes() if self.file else (self.text or "").encode()
        except OSError as error:
            raise Invalid(f"cannot read the sample {self.file}: {error.strerror}", "Put it in the workspace.") from None
        return {"base64": base64.b64encode(body).decode(), **judging}


class Model(NamesModel):
    """A finished `archive`, or a `handler` and the files to build one from."""

    archive: LocalPath | None = None
    handler: LocalPath | None = None
    serialized_file: LocalPath | None = None
    model_file: LocalPath | None = None
    extra_files: list[LocalPath] = []
    model: ModelName | None = None
    config: Config = {}
    requirements: Annotated[str | list[str], PlainValidator(_requirements)] | None = None
    workers: Workers | None = None
    gpus: Gpus | None = None
    sample: Sample | None = None

    @model_validator(mode="before")
    @classmethod
    def _place_torchserves_keys(cls, data: Any) -> Any:
        for key in [str(key) for key in data if key not in cls.model_fields] if isinstance(data, dict) else ():
            if (meant := meant_key(key)) in ("minWorkers", "maxWorkers"):
                raise Invalid("unknown key", 'Give the least and the most as "workers": [2, 4].', key=key)
            if meant:
                raise Invalid("unknown key", f'Give it as "config": {{"{meant}": ...}}.', key=key)
        return data

    def mistakes(self) -> Iterator[Invalid]:
        """In `config`. For a model from parts they are only notes, since that has always taken any dict."""
        for mistake in config_mistakes(self.config):
            yield Invalid(str(mistake), mistake.fix, key=f"config.{mistake.key}")
        for key, end in zip(("minWorkers", "maxWorkers"), self.workers or (), strict=False):
            if self.config.get(key, end) != end:
                yield Invalid(f"it contradicts workers, which is {self.workers}", "Remove it.", key=f"config.{key}")

    @model_validator(mode="after")
    def _archive_or_parts(self) -> Self:
        parts = [key for key in PARTS if key in self.model_fields_set]
        if self.archive and parts:
            raise Invalid("a finished archive cannot take it", f"Remove archive or {parts[0]}.", key=parts[0])
        if self.archive and not self.archive.endswith(".mar"):
            raise Invalid("it is not a .mar file", "Build it in torch-model-archiver's default format.", key="archive")
        if self.handler and not self.handler.endswith(".py") and self.handler not in OWN_HANDLERS:
            fix = f"Give a .py file, or one of TorchServe's own. {suggest(self.handler, OWN_HANDLERS)}"
            raise Invalid(f"unknown handler {self.handler!r}", fix, key="handler")
        if self.ref:
            self.ref.verify()
        for mistake in self.mistakes() if self.archive else ():
            raise mistake
        return self

    @property
    def ref(self) -> ModelRef | None:
        return self.ref_to(self.model) if self.model else None

    @property
    def worker_bounds(self) -> WorkerRange:
        """What the inventory allows, by `workers` or by `config`."""
        least, most = count(self.config.get("minWorkers")) or 1, count(self.config.get("maxWorkers")) or MOST_WORKERS
        return self.workers or WorkerRange(least, most)

    def archived_settings(self, workspace: Path) -> dict[str, Any]:
        with suppress(Invalid):  # see archive_mistakes
            return settings_in(in_workspace(workspace, self.archive)) if self.archive else {}
        return {}

    def archive_mistakes(self, workspace: Path) -> Iterator[Invalid]:
        try:
            if self.archive:
                settings_in(in_workspace(workspace, self.archive))
        except Invalid as error:
            yield Invalid(str(error), error.fix, key="archive")

    def settings(self, workspace: Path) -> dict[str, Any]:
        """Its model-config.yaml: the inventory's keys over the archive's."""
        return merged(self.archived_settings(workspace), self.config)

    def required(self, workspace: Path) -> list[Requirement]:
        """Raise OSError for a file that cannot be read, and Invalid for a line that no lock can hold."""
        if isinstance(self.requirements, str):
            return list(read_requirements(self.requirements, lambda path: in_workspace(workspace, path).read_bytes()))
        if self.requirements is None and self.archive:
            return requirements_in(in_workspace(workspace, self.archive))
        return [Requirement(text) for text in self.requirements or []]

    def as_archive(self, name: str, workspace: Path) -> Archive:
        if self.archive:
            return Archive(name, [local_file(in_workspace(workspace, self.archive), "model.mar")], None)
        options = {"version": BUILT_VERSION, "handler": self.handler or ""}
        parts = [part for path in self.extra_files for part in local_files(in_workspace(workspace, path))]
        handler = None if self.handler in OWN_HANDLERS else self.handler
        for option, path in {
            "handler": handler,
            "serialized-file": self.serialized_file,
            "model-file": self.model_file,
        }.items():
            if path:
                parts.append(local_file(in_workspace(workspace, path)))
                options[option] = parts[-1].path
        return Archive(
            name,
            parts,
            {
                "options": options,
                "config": self.config,
                "model": {"model": self.ref.id, "revision": self.ref.revision} if self.ref else None,
            },
        )
