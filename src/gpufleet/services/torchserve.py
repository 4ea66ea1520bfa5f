"""TorchServe: several instances a host, each with its own ports, working directory and models."""

import json
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import yaml
from pydantic import Field, model_validator

from gpufleet.agent.actions import drain_torchserve
from gpufleet.agent.protocol.results import Examination, Files, Java, OwnKey, Requests
from gpufleet.agent.trials import torchserve
from gpufleet.errors import PlanProblem, UsageError, suggest
from gpufleet.services.archives import Archive, version_in
from gpufleet.services.base import (
    LOOPBACK,
    DeclaredService,
    GpuService,
    HasArchives,
    Label,
    Listens,
    MakesKeys,
    PlannedService,
    Process,
    RetriesWorkers,
    TakesKey,
    Trial,
    launcher,
    trial,
    waiver,
)
from gpufleet.services.memory import Need
from gpufleet.services.obstacles import Obstacle
from gpufleet.services.rendering import render
from gpufleet.services.requirements import ModelRequirement, of_requirements
from gpufleet.services.torchserve_config import KEYS
from gpufleet.services.torchserve_gpus import GpuAssignment
from gpufleet.services.torchserve_models import BUILT_VERSION, REQUIREMENTS_FORMS, Model
from gpufleet.services.torchserve_properties import INSTALLS, Properties, without_effect
from gpufleet.settings import Invalid, ModelRef, Name, Port, Seconds, in_workspace
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

LAUNCHER = "start_torchserve.py"
LAUNCHER_PARTS = ("torchserve_keys.py", "ManagedModelServer.java")
PLACEMENT_LAUNCHER = "seat_torchserve.py"
# Upstream's 60 minutes lock every client out an hour after the start.
TOKEN_MINUTES = 10 * 365 * 24 * 60

EXAMINATION = Label[Examination]("examination")
JAVA = Label[Java]("java")
SNAPSHOTS = Label[Files]("snapshots")


def _seconds_for(samples: Requests) -> int:
    return 10 + sum(sample["timeout"] for sample in samples.values() if sample)


class TorchServe(GpuService, Listens, HasArchives, TakesKey, MakesKeys, RetriesWorkers):
    kind = inventory_key = "torchserve"
    default_port = 8080
    retry_line = "Retry worker: "
    reserved_flags = {
        "--ts-config": "properties",
        "--model-store": "models",
        "--models": "models",
        "--disable-token-auth": "`invoke key` to get the key",
        "--stop": "",
    }

    models: Annotated[dict[Name, Model], Field(min_length=1)]
    management_port: Port | None = None
    metrics_port: Port | None = None
    grpc_port: Port | None = None
    grpc_management_port: Port | None = None
    properties: Properties = {}
    drain_timeout: Seconds = 120

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name in {"TMPDIR", "TEMP", "TS_CONFIG_FILE", "GPUFLEET_API_KEY_FILE"} & self.env.keys():
            raise Invalid("gpufleet decides this for TorchServe", "Remove it.", key=f"env.{name}")
        if ":" in self.listen:
            raise Invalid("TorchServe does not parse IPv6 addresses", "Give an IPv4 address.", key="listen")
        if self.api_key and "token_expiration_min" in self.properties:
            raise Invalid("an api_key does not expire", "Remove one of the two.", "properties.token_expiration_min")
        return self

    def verify(self, declared: DeclaredService) -> None:
        for name, model in self.models.items():
            if declared.managed and not (model.archive or model.handler):
                raise Invalid("there is nothing to serve", "Give archive, or handler and its files.", f"models.{name}")

    def read_inputs(self, planned: PlannedService) -> None:
        super().read_inputs(planned)
        for name, model in self.models.items():
            try:
                with suppress(Invalid):  # an obstacle
                    model.required(planned.workspace)
            except OSError as error:
                message = f"cannot read {error.filename}, the requirements of {name}: {error.strerror}"
                raise Invalid(message, REQUIREMENTS_FORMS) from None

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

    def model_refs(self) -> list[ModelRef]:
        return [model.ref for model in self.models.values() if model.ref]

    def archives(self, workspace: Path) -> list[Archive]:
        return [model.as_archive(name, workspace) for name, model in self.models.items()]

    def _assignment(self, planned: PlannedService, gpus: list[Gpu]) -> GpuAssignment:
        default_workers = int(self.properties.get("default_workers_per_model", 0))
        return GpuAssignment(self.models, gpus, planned.workspace, default_workers)

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        needs = []
        for name, model in self.models.items():
            declared = model.requirements is not None
            try:
                with suppress(OSError):  # a missing input
                    needs += [ModelRequirement(name, one, declared) for one in model.required(planned.workspace)]
            except Invalid as error:
                fix = error.fix if declared else "Give the model `requirements`, which replace its archive's file."
                yield Obstacle(str(error), fix, model=name, even_if_loaded=declared)
            for key in sorted(model.config.keys() - KEYS.keys() - model.archived_settings(planned.workspace).keys()):
                if model.archive and not isinstance(model.config[key], dict):
                    message = f"neither TorchServe nor the archive of {name} has the setting {key}"
                    yield Obstacle(message, f"Only its handler may read it. {suggest(key, KEYS)}", refuses=False)
        yield from of_requirements(needs, lock)

    def remarks(self, planned: PlannedService) -> Iterator[PlanProblem]:
        places = {
            f"models.{name}": [*model.mistakes(), *model.archive_mistakes(planned.workspace)]
            for name, model in self.models.items()
        }
        for place, mistakes in (places | {"properties": without_effect(self.properties)}).items():
            yield from (
                PlanProblem("service.config", f"{self.name}: {place}.{one.key}: {one}", one.fix) for one in mistakes
            )

    def placement_errors(self, planned: PlannedService) -> Iterator[PlanProblem]:
        return self._assignment(planned, planned.gpus).problems(self.name)

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        return self._assignment(planned, gpus).need(planned.sizes)

    def memory_settings(self, planned: PlannedService) -> object:
        fields = {"model", "revision", "config", "gpus"}
        return {
            name: model.model_dump(include=fields) | {"workers": model.workers.least if model.workers else None}
            for name, model in self.models.items()
        }

    def _properties(self, planned: PlannedService, assignment: GpuAssignment, unpacks: bool) -> dict[str, object]:
        workers = {}
        for name, model in self.models.items():
            version = version_in(in_workspace(planned.workspace, model.archive)) if model.archive else BUILT_VERSION
            if model.workers and version:
                workers[name] = {version: {"minWorkers": model.workers.least, "maxWorkers": model.workers.most}}
        return {
            "inference_address": f"http://{planned.bind}:{planned.port}",
            "management_address": f"http://{LOOPBACK}:{planned.ports['management_port']}",
            "metrics_address": f"http://{LOOPBACK}:{planned.ports['metrics_port']}",
            "grpc_inference_address": LOOPBACK,
            "grpc_inference_port": planned.ports["grpc_port"],
            "grpc_management_address": LOOPBACK,
            "grpc_management_port": planned.ports["grpc_management_port"],
            "model_store": planned.work / "store" if unpacks else planned.layout.archives,
            "load_models": ",".join(f"{archive.name}={archive.file}" for archive in self.archives(planned.workspace)),
            **({"models": json.dumps(workers)} if workers else {}),
            "number_of_gpu": assignment.number_of_gpu,
            "default_workers_per_model": len(planned.gpus) or 1,
            "default_startup_timeout": self.start_timeout,
            "disable_token_authorization": False,
            "token_expiration_min": TOKEN_MINUTES,
            "enable_model_api": False,
            "allowed_urls": f"file://{planned.layout.archives}/[^/]*",
            "metrics_mode": "prometheus",
            # Its collector needs nvgpu, and lists every GPU whichever are visible.
            "disable_system_metrics": True,
            **{key: value for key, value in self.properties.items() if key != INSTALLS},
        }

    def process(self, planned: PlannedService) -> Process:
        return self._process(planned, earlier=False)

    def earlier_process(self, planned: PlannedService, files: Collection[str]) -> Process | None:
        """It replaced a YAML only to place workers, and took no `config` for a finished archive."""
        if LAUNCHER_PARTS[0] in files or any(model.archive and model.config for model in self.models.values()):
            return None
        return self._process(planned, earlier=True)

    def _process(self, planned: PlannedService, earlier: bool) -> Process:
        assignment = self._assignment(planned, planned.gpus)
        settings = {} if earlier and not assignment.pinned else assignment.model_settings()
        program = [f"{planned.files}/{LAUNCHER}"]
        properties = self._properties(planned, assignment, unpacks=bool(settings))
        files = {
            "config.properties": render("config.properties", properties=properties),
            "log4j2.xml": render("log4j2.xml"),
            **{name: launcher(name) for name in (LAUNCHER, *LAUNCHER_PARTS)},
        }
        if settings:
            program = [f"{planned.files}/{PLACEMENT_LAUNCHER}", str(planned.layout.archives)]
            files[PLACEMENT_LAUNCHER] = launcher(PLACEMENT_LAUNCHER)
            # For a model that has a YAML, TorchServe takes 120 s in place of these properties.
            timeouts = {
                "startupTimeout": properties["default_startup_timeout"],
                "responseTimeout": properties.get("default_response_timeout", 120),
            }
            files |= {
                f"{name}.yaml": yaml.safe_dump(
                    one if earlier else timeouts | one, default_flow_style=None, sort_keys=False
                )
                for name, one in settings.items()
            }
        options = ["--ts-config", f"{planned.files}/config.properties", "--log-config", f"{planned.files}/log4j2.xml"]
        command = [f"{planned.stack}/bin/python", *program, "--start", "--ncs", *options]
        env = {"GPUFLEET_API_KEY_FILE": file} if (file := self._given_key_file(planned)) else {}
        return Process(command, assignment.env | env, files, by_index=True)

    def _given_key_file(self, planned: PlannedService) -> str | None:
        return self.key_file(planned) if planned.managed else None

    @staticmethod
    def _folder(planned: PlannedService) -> str | None:
        return str(planned.work) if planned.managed else planned.listener.cwd if planned.listener else None

    def _access(self, planned: PlannedService) -> tuple[str, str | None]:
        """Its management API, and the file of its keys."""
        folder = self._folder(planned)
        return f"http://{LOOPBACK}:{planned.ports['management_port']}", folder and f"{folder}/key_file.json"

    def _samples(self, planned: PlannedService, predict: bool) -> Requests:
        return {
            name: model.sample.to_json(planned.workspace) if model.sample and predict else None
            for name, model in self.models.items()
        }

    def pools(self, planned: PlannedService) -> list[str]:
        return [f"{name} in TorchServe" for name in self.models]

    def drain_action(self, planned: PlannedService) -> Trial:
        return trial(drain_torchserve.drain, planned.host)(*self._access(planned), timeout=self.drain_timeout)

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        samples = self._samples(planned, predict="torchserve.predict" not in planned.ignored)
        arguments = planned.url, *self._access(planned), samples, _seconds_for(samples)
        ready = trial(torchserve.ready, planned.host)
        # The release stores this call, and an earlier gpufleet does not know try_keys.
        return [ready(*arguments, try_keys=False) if "torchserve.token" in planned.ignored else ready(*arguments)]

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        if "torchserve.predict" in planned.ignored:
            yield waiver(self.name, "torchserve.predict")
            return
        for name in (name for name, model in self.models.items() if model.sample is None):
            message = f"a deploy does not judge the answers of {name} in {self.name}, since it has no sample"
            yield PlanProblem("torchserve.predict", message, f"Give {name} a sample in the inventory.")

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        running = f"/proc/{planned.listener.pid}/exe" if planned.listener and planned.listener.command[:1] else None
        if planned.maintenance:  # it has no stack
            return
        if planned.managed or not planned.listener or (running and "ModelServer" in " ".join(planned.listener.command)):
            program = f"{planned.stack}/lib/jvm/bin/java" if planned.managed else running or "java"
            # Only root may open the program of root's own JVM, which root runs as it is.
            foreign = not planned.managed and not (running and planned.listener and planned.listener.uid == 0)
            yield trial(torchserve.java, planned.host, JAVA, read_by=["torchserve.java"])(
                program=program, found=foreign, timeout=20
            )
        if planned.listener and (folder := self._folder(planned)):
            logs = Path(folder, (planned.listener.env or {}).get("LOG_LOCATION", "logs"))
            yield trial(torchserve.snapshots, planned.host, SNAPSHOTS, read_by=["torchserve.snapshot"])(
                folder=str(logs / "config"), timeout=5
            )

    def model_trials(self, planned: PlannedService, asked: Collection[str]) -> Iterable[Trial]:
        """Its keys are not sent to another user's program."""
        predict = "torchserve.predict" in asked
        describe = predict or "torchserve.workers" in asked
        if (
            planned.listener
            and "management_port" not in planned.foreign_ports
            and (describe or "torchserve.token" in asked)
        ):
            samples = self._samples(planned, predict) if describe else {}
            try_keys = "torchserve.token" not in planned.ignored
            examine = trial(torchserve.examine, planned.host, EXAMINATION)
            given = self._given_key_file(planned)
            yield examine(planned.url, *self._access(planned), samples, _seconds_for(samples), try_keys, given)

    def key_trial(self, planned: PlannedService, kind: str, renew: bool) -> Trial[OwnKey]:
        if renew and kind == "inference" and self._given_key_file(planned):
            raise UsageError(f"{planned.label} has its key from `api_key`\n  fix: Change that secret, and deploy.")
        return trial(torchserve.key, planned.host)(*self._access(planned), kind=kind, timeout=10, renew=renew)

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        for name, model in self.models.items():
            if model.sample and model.sample.text is not None:
                key = f'"Authorization: Bearer $({key_command} --service {self.name})"'
                body = ["-H", shlex.quote("Content-Type: text/plain"), "--data-raw", shlex.quote(model.sample.text)]
                return f"Get a prediction from {name}", [f"{planned.url}/predictions/{name}", "-H", key, *body]
        return None
