"""FastChat: the controller and its workers."""

import argparse
import inspect
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

from pydantic import Field

from gpufleet.agent.probe import model_task
from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.trials.fastchat import REJOIN_SECONDS
from gpufleet.agent.trials.fastchat_gates import CHECKS
from gpufleet.agent.trials.web import CALL_SECONDS
from gpufleet.errors import PlanProblem, suggest
from gpufleet.services import fastchat_loading, quantization
from gpufleet.services.base import (
    DeclaredService,
    Peer,
    PlannedService,
    Process,
    Service,
    ServicesByKind,
    Trial,
    gpu_variables,
    launcher,
    waiver,
)
from gpufleet.services.language import LanguageService
from gpufleet.services.memory import Need, language_model
from gpufleet.services.obstacles import CAUSAL, SEQ2SEQ, SEQ2SEQ_WORDS, Obstacle, of_architecture
from gpufleet.settings import Invalid, Name, Seconds, Text, matching
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

LAUNCHER = "start_fastchat.py"
WORKER_MODULES = ("worker_embedding.py", "worker_slots.py", "worker_weights.py")
# Upstream's 45 s would leave a restarted controller without workers for that long.
HEARTBEAT_SECONDS = 10
COMMON_FLAGS = {"--host": "listen, or the host's address", "--port": "port", "--ssl": "a TLS proxy in front"}


def part_process(planned: PlannedService, part: str, arguments: list[str], env: dict[str, str]) -> Process:
    program = [f"{planned.stack}/bin/python", f"{planned.files}/{LAUNCHER}", part]
    return Process(
        [*program, "--host", planned.bind, "--port", str(planned.port), *arguments],
        # With LOGDIR empty it logs to the service manager alone, not to a new file at each start.
        {"LOGDIR": "", "TMPDIR": str(planned.work), **gpu_variables(planned.gpus), **env},
        {LAUNCHER: launcher(LAUNCHER)},
    )


def controller_call(client: PlannedService, controller: PlannedService, action: str = "controller") -> Trial:
    return Trial(client.host, f"fastchat.{action}", {"url": controller.url}, CALL_SECONDS, ("fastchat.controller",))


def controller_of(planned: PlannedService) -> PlannedService:
    return planned if isinstance(planned.spec, Controller) else planned.upstreams[0]


def workers_of(planned: PlannedService) -> list[PlannedService]:
    return [upstream for upstream in planned.upstreams if isinstance(upstream.spec, Worker)]


def listening(workers: list[PlannedService]) -> list[str]:
    return [worker.url for worker in workers if worker.listener]


class Controller(Service):
    kind = inventory_key = "fastchat_controller"
    default_port = 21001
    reserved_flags = COMMON_FLAGS

    name: Name = "fastchat-controller"

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        return workers_under(declared, directory)

    def process(self, planned: PlannedService) -> Process:
        return part_process(planned, "controller", [], {})

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        return [controller_call(planned, planned)]

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [planned.port]

    def call_from(self, client: PlannedService, planned: PlannedService) -> tuple[PlannedService, str]:
        return client, "controller"

    def trials(self, planned: PlannedService) -> dict[str, Trial]:
        if not planned.listener:
            return {}
        arguments = {"url": planned.url, "expected": listening(workers_of(planned))}
        registry = Trial(
            planned.host,
            "fastchat.registry",
            arguments,
            REJOIN_SECONDS,
            ("fastchat.registry",),
            (*workers_of(planned),),
        )
        return {"controller": controller_call(planned, planned), "registry": registry}


class Member(Service):
    """A service that belongs to a controller."""

    controller: str | None = None

    def find_controller(self, declared: DeclaredService, directory: ServicesByKind) -> DeclaredService:
        controllers = {controller.host: controller for controller in directory[Controller]}
        if not controllers:
            raise Invalid("there is no controller in the inventory", 'Give one host "fastchat_controller": {}.')
        if self.controller and self.controller not in controllers:
            raise Invalid(f"{self.controller!r} has no controller", suggest(self.controller, controllers), "controller")
        if len(controllers) == 1:
            return directory[Controller][0]
        if chosen := controllers.get(self.controller or declared.host):
            return chosen
        raise Invalid("there are several controllers", f'Set "controller" to one of: {", ".join(controllers)}.')

    def depends_on(self, upstreams: list[Peer]) -> list[Peer]:
        return upstreams[:1]

    def trials(self, planned: PlannedService) -> dict[str, Trial]:
        controller = controller_of(planned)
        return {"controller": controller_call(planned, controller)} if controller.listener else {}


def workers_under(controller: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
    def belongs(worker: DeclaredService) -> bool:
        try:
            return isinstance(worker.spec, Worker) and worker.spec.find_controller(worker, directory) is controller
        except Invalid:  # reported at the worker
            return False

    return list(filter(belongs, directory[Worker]))


@cache
def _load_options(*args: str) -> argparse.Namespace:
    """Those of a worker's `args` that bear on its memory."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--dtype", "--max-gpu-memory", "--gptq-wbits", "--awq-wbits"):
        parser.add_argument(flag, nargs="?")
    for flag in ("--load-8bit", "--cpu-offloading", "--enable-exllama", "--enable-xft"):
        parser.add_argument(flag, nargs="?", const=True)
    return parser.parse_known_args(args)[0]


def _has_own_loader(given: argparse.Namespace) -> bool:
    return any([given.gptq_wbits, given.awq_wbits, given.cpu_offloading, given.enable_exllama, given.enable_xft])


@cache
def _worker_modules() -> dict[str, str]:
    return {"model_task.py": inspect.getsource(model_task), **{name: launcher(name) for name in WORKER_MODULES}}


class Worker(Member, LanguageService):
    kind = "fastchat_worker"
    inventory_key = "fastchat_workers"
    default_port = 21002
    start_needs = ("fastchat.controller",)
    reserved_flags = COMMON_FLAGS | {
        "--worker-address": "the host's address",
        "--controller-address": "controller",
        "--model-path": "model",
        "--model-names": "model_names",
        "--revision": "revision",
        "--device": "the host's device",
        "--gpus": "gpus",
        "--num-gpus": "gpu_count",
        "--no-register": "",
    }

    model_names: Annotated[list[Annotated[Text, matching(r"[^,\s-][^,]*", "Use no comma.")]], Field(min_length=1)] = []
    conv_template: Name | None = None
    drain_timeout: Seconds = 120

    def _auto_class(self, planned: PlannedService, gpus: list[Gpu]) -> str:
        """FastChat chooses it by words in the model's name."""
        name = self.model.lower()
        compresses_t5 = self._compresses(gpus) and self.size(planned).family in ("t5", "mt5", "umt5", "longt5")
        if self.task_of(planned) == EMBED or any(word in name for word in ("chatglm", "codegeex")):
            return "AutoModel"
        return SEQ2SEQ if compresses_t5 or any(word in name for word in SEQ2SEQ_WORDS) else CAUSAL

    def _compresses(self, gpus: list[Gpu]) -> bool:
        """FastChat ignores --load-8bit on several GPUs."""
        return bool(_load_options(*self.args).load_8bit) and len(gpus) <= 1

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        given, size = _load_options(*self.args), self.size(planned)
        if _has_own_loader(given):
            yield from fastchat_loading.of_loader(given, lock)
            return
        auto_class = self._auto_class(planned, gpus)
        yield from of_architecture(size, lock, auto_class, runs_own_code=True)
        yield from quantization.obstacles(size, lock, gpus)
        yield from fastchat_loading.of_weights(size, lock, gpus, given.dtype, self._compresses(gpus))
        if auto_class == CAUSAL:
            yield from fastchat_loading.of_generating(size, lock)

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        given, size = _load_options(*self.args), self.size(planned)
        if _has_own_loader(given):
            return Need.of_unknown_size(len(gpus), "its args choose a loader of their own")
        # FastChat loads float16 whatever the files hold.
        width = 4 if given.dtype == "float32" else 2
        storage = fastchat_loading.storage(size, planned.lock, gpus, 1 if self._compresses(gpus) else width, width)
        smaller = ', "args": ["--load-8bit"] on one GPU,' if size.quantization is None else ","
        advice = f"Give it more or emptier GPUs{smaller} or fewer cache_tokens."
        if storage.unpacks:
            advice += f" {quantization.why_unpacked(size, planned.lock, gpus)}"
        return language_model(size, storage, len(gpus), split=len(gpus), tokens=self.cache_tokens, advice=advice)

    def memory_settings(self, planned: PlannedService) -> object:
        return [self.model, self.revision, self.cache_tokens, vars(_load_options(*self.args))]

    def _memory_flag(self, planned: PlannedService) -> list[str]:
        """Without it, FastChat fills the first GPU to 85% and leaves it no room for its share of the KV cache."""
        limit = planned.memory_limit.mib if planned.memory_limit else None
        return ["--max-gpu-memory", f"{limit}MiB"] if limit and not _load_options(*self.args).max_gpu_memory else []

    def _dtype_flag(self, planned: PlannedService) -> list[str]:
        size = planned.sizes.get(self.model_refs()[0])
        needed = size and fastchat_loading.needs_bfloat16(size, planned.lock, planned.gpus)
        return ["--dtype", "bfloat16"] if needed and not _load_options(*self.args).dtype else []

    def served_names(self, managed: bool) -> list[str]:
        """Its own name, and FastChat's default, under which the workers of one model share the load."""
        default = self.model.rstrip("/").rpartition("/")[2].replace(",", "_")
        return self.model_names or list(dict.fromkeys([self.name, default] if managed else [default]))

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        return [self.find_controller(declared, directory)]

    def process(self, planned: PlannedService) -> Process:
        path = str(planned.layout.model(self.model, self.revision))
        arguments = [
            *("--worker-address", planned.url, "--controller-address", controller_of(planned).url),
            *("--model-path", path, "--model-names", ",".join(self.served_names(managed=True))),
            *(("--device", "cuda", "--num-gpus", str(len(planned.gpus))) if planned.gpus else ("--device", "cpu")),
            *self._memory_flag(planned),
            *self._dtype_flag(planned),
            *(("--conv-template", self.conv_template) if self.conv_template else ()),
        ]
        env = {
            "GPUFLEET_MODEL": self.model,
            "GPUFLEET_DRAIN_FLAG": str(planned.layout.draining(self.name)),
            **({"GPUFLEET_TASK": self.task} if self.task else {}),
            "HF_HUB_OFFLINE": "1",
            "FASTCHAT_WORKER_HEART_BEAT_INTERVAL": str(HEARTBEAT_SECONDS),
        }
        process = part_process(planned, "worker", arguments, env)
        return replace(process, files=process.files | _worker_modules())

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        arguments = {"python": f"{planned.stack}/bin/python", "name": self.conv_template}
        return [Trial(planned.host, "fastchat.template", arguments, 60)] if self.conv_template else []

    def possible_tasks(self, planned: PlannedService) -> list[str]:
        task = self.task_of(planned)
        return [task] if task else [GENERATE, EMBED]

    def gate_samples(self, ignored: Collection[str]) -> dict[str, Any]:
        """By task. The worker tells which applies."""
        samples = {
            GENERATE: {"prompt": self.sample.prompt, "expect": self.sample.expected},
            EMBED: {"texts": self.sample.texts},
        }
        return {task: samples[task] for task in samples if CHECKS[task] not in ignored and self.task in (None, task)}

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        arguments = {
            "url": planned.url,
            "controller_url": controller_of(planned).url,
            "flag": str(planned.layout.draining(self.name)),
            "samples": self.gate_samples(planned.ignored),
        }
        return [Trial(planned.host, "fastchat_gates.worker", arguments, self.sample.timeout)]

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        checks = [CHECKS[task] for task in self.possible_tasks(planned)]
        return (waiver(self.name, check) for check in checks if check in planned.ignored)

    def drain_action(self, planned: PlannedService) -> Trial:
        arguments = {"url": planned.url, "controller_url": controller_of(planned).url}
        flag = str(planned.layout.draining(self.name))
        return Trial(planned.host, "draining.worker", arguments | {"flag": flag}, self.drain_timeout)

    def pools(self, planned: PlannedService) -> list[str]:
        return [f"{name} under {controller_of(planned).host}" for name in self.served_names(planned.managed)]

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [planned.port]

    def trials(self, planned: PlannedService) -> dict[str, Trial]:
        found = super().trials(planned)
        if planned.listener:
            for host in {planned.host, *(client.host for client in planned.clients)}:
                checks = ("fastchat.worker-address", *["fastchat.registry"] * (host == planned.host))
                found[f"from {host}"] = Trial(host, "fastchat.worker", {"url": planned.url}, CALL_SECONDS, checks)
        return found

    def model_trials(self, planned: PlannedService, asked: Collection[str]) -> dict[str, Trial]:
        """Labelled by task. On the host, each first makes sure that this is the running worker's."""
        if not planned.listener:
            return {}
        common = {"url": planned.url, "declared": self.task_of(planned), "pid": planned.listener.pid}
        inputs: dict[str, dict[str, Any]] = {
            GENERATE: {"prompt": self.sample.prompt},
            EMBED: {"texts": self.sample.texts},
        }
        return {
            task: Trial(planned.host, f"fastchat_tasks.{task}", common | inputs[task], self.sample.timeout)
            for task in self.possible_tasks(planned)
            if CHECKS[task] in asked
        }
