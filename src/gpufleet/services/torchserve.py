"""TorchServe: several instances a host, each with its own ports, working directory and models."""

import base64
import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from gpufleet.errors import suggest
from gpufleet.fleet.settings import (
    Address,
    Count,
    Invalid,
    LocalPath,
    ModelName,
    ModelRef,
    Name,
    Port,
    Revision,
    Seconds,
    Settings,
    Text,
    in_workspace,
)
from gpufleet.services.archives import Archive, local_file, local_files, version_in
from gpufleet.services.base import LOOPBACK, Declared, GpuService, Placed, Process, Trial, gpu_variables, launcher
from gpufleet.services.rendering import render

LAUNCHER = "start_torchserve.py"
# Upstream's 60 minutes lock every client out an hour after the start.
TOKEN_MINUTES = 10 * 365 * 24 * 60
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
RESERVED_PROPERTIES = re.compile(
    r"(grpc_)?(inference|management|metrics)_(address|port)|model_store|load_models|model_snapshot|models"
    r"|number_of_gpu|disable_token_authorization|enable_envvars_config"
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

    def to_json(self, workspace: Path) -> dict[str, Any]:
        if self.data is not None:
            return {"json": self.data, "expect": self.expect, "timeout": self.timeout}
        try:
            body = in_workspace(workspace, self.file).read_bytes() if self.file else (self.text or "").encode()
        except OSError as error:
            raise Invalid(f"cannot read the sample {self.file}: {error.strerror}", "Put it in the workspace.") from None
        return {"base64": base64.b64encode(body).decode(), "expect": self.expect, "timeout": self.timeout}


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
    sample: Sample | None = None

    @model_validator(mode="after")
    def _archive_or_parts(self) -> Self:
        parts = sorted(self.model_fields_set - {"archive", "workers", "sample"})
        if self.archive and parts:
            raise Invalid("a finished archive cannot take it", f"Remove archive or {parts[0]}.", key=parts[0])
        if self.archive and not self.archive.endswith(".mar"):
            raise Invalid("it is not a .mar file", "Build it in torch-model-archiver's default format.", key="archive")
        if self.handler and not self.handler.endswith(".py") and self.handler not in OWN_HANDLERS:
            fix = f"Give a .py file, or one of TorchServe's own. {suggest(self.handler, OWN_HANDLERS)}"
            raise Invalid(f"unknown handler {self.handler!r}", fix, key="handler")
        if "parallelType" in self.config:
            raise Invalid(
                "a parallel model would escape onto other services' GPUs", "Remove it.", "config.parallelType"
            )
        if self.ref:
            self.ref.verify()
        return self

    @property
    def ref(self) -> ModelRef | None:
        return ModelRef(self.model, self.revision) if self.model else None

    def as_archive(self, name: str, workspace: Path) -> Archive:
        if self.archive:
            return Archive(name, [local_file(in_workspace(workspace, self.archive), "model.mar")], None)
        options = {"version": BUILT_VERSION, "handler": self.handler}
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
            name, parts, {"options": options, "config": self.config, "model": self.ref and self.ref.to_json()}
        )


class TorchServe(GpuService):
    kind = inventory_key = "torchserve"
    default_port = 8080
    makes_keys = True
    retry_line = "Retry worker: "
    reserved_flags = {
        "--ts-config": "properties",
        "--model-store": "models",
        "--models": "models",
        "--disable-token-auth": "`invoke key` to get the key",
        "--stop": "",
    }

    models: Annotated[dict[Name, Model], Field(min_length=1)]
    listen: Address = LOOPBACK
    management_port: Port | None = None
    metrics_port: Port | None = None
    grpc_port: Port | None = None
    grpc_management_port: Port | None = None
    properties: dict[Name, bool | int | float | Text] = {}

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name in {"TMPDIR", "TEMP", "TS_CONFIG_FILE"} & self.env.keys():
            raise Invalid("gpufleet decides this for TorchServe", "Remove it.", key=f"env.{name}")
        if ":" in self.listen:
            raise Invalid("TorchServe does not parse IPv6 addresses", "Give an IPv4 address.", key="listen")
        for key in filter(RESERVED_PROPERTIES.fullmatch, self.properties):
            raise Invalid("gpufleet sets this property", "Use the service's own keys.", key=f"properties.{key}")
        return self

    def verify(self, declared: Declared) -> None:
        for name, model in self.models.items():
            if declared.managed and not (model.archive or model.handler):
                raise Invalid("there is nothing to serve", "Give archive, or handler and its files.", f"models.{name}")

    def wanted_ports(self) -> dict[str, int]:
        port = self.port or self.default_port
        grpc = 7070 if port == self.default_port else port + 3
        others = {
            "management_port": port + 1,
            "metrics_port": port + 2,
            "grpc_port": grpc,
            "grpc_management_port": grpc + 1,
        }
        return {"port": port, **others} | self.fixed_ports()

    def fixed_ports(self) -> dict[str, int]:
        return {key: port for key, port in self if key.endswith("port") and port}

    def listen_address(self) -> str:
        return self.listen

    def model_refs(self) -> list[ModelRef]:
        return [model.ref for model in self.models.values() if model.ref]

    def archives(self, workspace: Path) -> list[Archive]:
        return [model.as_archive(name, workspace) for name, model in self.models.items()]

    def _properties(self, placed: Placed) -> dict[str, object]:
        workers = {}
        for name, model in self.models.items():
            version = version_in(in_workspace(placed.workspace, model.archive)) if model.archive else BUILT_VERSION
            if model.workers and version:
                workers[name] = {version: {"minWorkers": model.workers, "maxWorkers": model.workers}}
        return {
            "inference_address": f"http://{placed.bind}:{placed.port}",
            "management_address": f"http://{LOOPBACK}:{placed.ports['management_port']}",
            "metrics_address": f"http://{LOOPBACK}:{placed.ports['metrics_port']}",
            "grpc_inference_address": LOOPBACK,
            "grpc_inference_port": placed.ports["grpc_port"],
            "grpc_management_address": LOOPBACK,
            "grpc_management_port": placed.ports["grpc_management_port"],
            "model_store": placed.layout.archives,
            "load_models": ",".join(f"{archive.name}={archive.file}" for archive in self.archives(placed.workspace)),
            **({"models": json.dumps(workers)} if workers else {}),
            # A count of the visible cards, not a list of ids. Only 0 keeps it off them.
            "number_of_gpu": len(placed.cards),
            "default_workers_per_model": len(placed.cards) or 1,
            "default_startup_timeout": self.start_timeout,
            "disable_token_authorization": False,
            "token_expiration_min": TOKEN_MINUTES,
            "enable_model_api": False,
            "allowed_urls": f"file://{placed.layout.archives}/[^/]*",
            "metrics_mode": "prometheus",
            # Its collector needs nvgpu, and lists every card whichever are visible.
            "disable_system_metrics": True,
            **self.properties,
        }

    def describe(self, placed: Placed) -> Process:
        return Process(
            [
                *(f"{placed.stack}/bin/python", f"{placed.files}/{LAUNCHER}", "--start", "--ncs"),
                *("--ts-config", f"{placed.files}/config.properties", "--log-config", f"{placed.files}/log4j2.xml"),
            ],
            # TorchServe takes an empty CUDA_VISIBLE_DEVICES for every card.
            gpu_variables(placed.cards) if placed.cards else {},
            {
                "config.properties": render("config.properties", properties=self._properties(placed)),
                "log4j2.xml": render("log4j2.xml"),
                LAUNCHER: launcher(LAUNCHER),
            },
        )

    @staticmethod
    def _folder(placed: Placed) -> str | None:
        return str(placed.work) if placed.managed else placed.listener.cwd if placed.listener else None

    def _access(self, placed: Placed) -> dict[str, Any]:
        folder = self._folder(placed)
        return {
            "management": f"http://{LOOPBACK}:{placed.ports['management_port']}",
            "key_file": folder and f"{folder}/key_file.json",
        }

    def _examination(self, placed: Placed, action: str, only_for: tuple[str, ...] = ()) -> Trial:
        samples = {name: model.sample and model.sample.to_json(placed.workspace) for name, model in self.models.items()}
        timeout = 10 + sum(model.sample.timeout for model in self.models.values() if model.sample)
        arguments = {"url": placed.url, "samples": samples, **self._access(placed)}
        return Trial(placed.host, f"torchserve.{action}", arguments, timeout, only_for)

    def ready_trials(self, placed: Placed) -> list[Trial]:
        return [self._examination(placed, "ready")]

    def trials(self, placed: Placed) -> dict[str, Trial]:
        found = {}
        running = f"/proc/{placed.listener.pid}/exe" if placed.listener and placed.listener.command[:1] else None
        if placed.managed or not placed.listener or (running and "ModelServer" in " ".join(placed.listener.command)):
            program = f"{placed.layout.current}/stack/lib/jvm/bin/java" if placed.managed else running or "java"
            found["java"] = Trial(placed.host, "torchserve.java", {"program": program}, 20)
        if placed.listener:
            checks = ("torchserve.token", "torchserve.workers", "torchserve.predict")
            found["examination"] = self._examination(placed, "examine", checks)
            if folder := self._folder(placed):
                logs = Path(folder, (placed.listener.env or {}).get("LOG_LOCATION", "logs"))
                found["snapshots"] = Trial(placed.host, "torchserve.snapshots", {"folder": str(logs / "config")}, 5)
        return found

    def key_trial(self, placed: Placed, kind: str) -> Trial:
        return Trial(placed.host, "torchserve.key", {"kind": kind, **self._access(placed)}, 10)

    def example(self, placed: Placed, key_command: str) -> tuple[str, list[str]] | None:
        for name, model in self.models.items():
            if model.sample and model.sample.text is not None:
                key = f'"Authorization: Bearer $({key_command} --service {self.name})"'
                body = ["-H", shlex.quote("Content-Type: text/plain"), "--data-raw", shlex.quote(model.sample.text)]
                return f"Get a prediction from {name}", [f"{placed.url}/predictions/{name}", "-H", key, *body]
        return None
