"""TorchServe's models, as the inventory has them."""

import base64
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, model_validator

from gpufleet.agent.protocol.results import PredictionRequest
from gpufleet.errors import suggest
from gpufleet.services.archives import Archive, local_file, local_files, settings_in
from gpufleet.settings import (
    Count,
    Gpus,
    Invalid,
    LocalPath,
    ModelName,
    ModelRef,
    Revision,
    Seconds,
    Settings,
    Text,
    in_workspace,
)

BUILT_VERSION = "1.0"
OWN_HANDLERS = (
    "base_handler",
    "dali_image_classifier",
    "image_classifier",
    "image_segmenter",
    "object_detector",
    "text_classifier",
    "vllm_handler",
)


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


class Model(Settings):
    """A finished `archive`, or a `handler` and the files to build one from."""

    archive: LocalPath | None = None
    handler: LocalPath | None = None
    serialized_file: LocalPath | None = None
    model_file: LocalPath | None = None
    extra_files: list[LocalPath] = []
    model: ModelName | None = None
    revision: Revision = "main"
    config: dict[str, JsonValue] = {}
    workers: Count | None = None
    gpus: Gpus | None = None
    sample: Sample | None = None

    @model_validator(mode="after")
    def _archive_or_parts(self) -> Self:
        parts = sorted(self.model_fields_set - {"archive", "workers", "gpus", "sample"})
        if self.archive and parts:
            raise Invalid("a finished archive cannot take it", f"Remove archive or {parts[0]}.", key=parts[0])
        if self.archive and not self.archive.endswith(".mar"):
            raise Invalid("it is not a .mar file", "Build it in torch-model-archiver's default format.", key="archive")
        if self.handler and not self.handler.endswith(".py") and self.handler not in OWN_HANDLERS:
            fix = f"Give a .py file, or one of TorchServe's own. {suggest(self.handler, OWN_HANDLERS)}"
            raise Invalid(f"unknown handler {self.handler!r}", fix, key="handler")
        if self.ref:
            self.ref.verify()
        return self

    @property
    def ref(self) -> ModelRef | None:
        return ModelRef(self.model, self.revision) if self.model else None

    def settings(self, workspace: Path) -> dict[str, Any]:
        """Read its model-config.yaml, from the archive or the inventory."""
        return settings_in(in_workspace(workspace, self.archive)) if self.archive else dict(self.config)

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
                "model": {"model": self.ref.model, "revision": self.ref.revision} if self.ref else None,
            },
        )
