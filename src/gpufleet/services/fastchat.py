"""FastChat: the controller and its workers."""

import argparse
import inspect
from collections.abc import Iterable, Iterator
from functools import cache

from gpufleet.agent.actions import drain
from gpufleet.agent.probe import model_task
from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.protocol.results import Embedding, Generation, Models, Registry, WorkerStatus
from gpufleet.agent.trials import fastchat, fastchat_gates, fastchat_tasks
from gpufleet.agent.trials.fastchat import REJOIN_SECONDS
from gpufleet.agent.trials.fastchat_gates import CHECKS
from gpufleet.agent.trials.web import CALL_SECONDS
from gpufleet.errors import suggest
from gpufleet.services import fastchat_loading, quantization
from gpufleet.services.base import (
    DeclaredService,
    Label,
    Peer,
    PlannedService,
    Process,
    Results,
    Service,
    ServicesByKind,
    Trial,
    declared_of_kind,
    gpu_variables,
    launcher,
    of_kind,
    trial,
)
from gpufleet.services.language import EMBEDDING, GENERATION, Backend
from gpufleet.services.memory import Need, language_model
from gpufleet.services.obstacles import CAUSAL, SEQ2SEQ, SEQ2SEQ_WORDS, Obstacle, of_architecture
from gpufleet.settings import Invalid, Name, Seconds
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

LAUNCHER = "start_fastchat.py"
# What the launcher imports for each part.
MODULES = {
    "controller": "controller_health",
    "api": "api_answers api_errors api_requests api_routes api_workers conv_prompts",
    "worker": "conv_prompts template_choice worker_embedding worker_generation worker_prompts worker_slots "
    "worker_weights",
    "web": "web_chats",
}
# As conv_template, it asks for the model's own, also where FastChat has one.
OWN_TEMPLATE = "chat_template"
# Upstream's 45 s would leave a restarted controller without workers for that long.
HEARTBEAT_SECONDS = 10
COMMON_FLAGS = {"--host": "listen, or the host's address", "--port": "port", "--ssl": "a TLS proxy in front"}

CONTROLLER = Label[Models]("controller")
REGISTRY = Label[Registry]("registry")
# A worker's status, as one host that calls it finds it.
FROM = Label[WorkerStatus]("from")


@cache
def part_files(part: str) -> dict[str, str]:
    files = {name: launcher(name) for name in [LAUNCHER, *(f"{module}.py" for module in MODULES[part].split())]}
    return files | {"model_task.py": inspect.getsource(model_task)} if part == "worker" else files


def part_process(planned: PlannedService, part: str, arguments: list[str], env: dict[str, str]) -> Process:
    program = [f"{planned.stack}/bin/python", f"{planned.files}/{LAUNCHER}", part]
    return Process(
        [*program, "--host", planned.bind, "--port", str(planned.port), *arguments],
        # With LOGDIR empty it logs to the service manager alone, not to a new file at each start.
        {"LOGDIR": "", "TMPDIR": str(planned.work), **gpu_variables(planned.gpus), **env},
        part_files(part),
    )


def controller_call(client: PlannedService) -> Trial[Models]:
    call = trial(fastchat.controller, client.host, CONTROLLER, read_by=["fastchat.controller"])
    return call(url=controller_of(client).url, timeout=CALL_SECONDS)


def call_between(
    client: PlannedService, upstream: PlannedService
) -> tuple[PlannedService, Label[Models] | Label[WorkerStatus]]:
    """Whose trial, under which label, tells whether one part of FastChat reaches another."""
    return (client, CONTROLLER) if isinstance(upstream.spec, Controller) else (upstream, FROM.of(client.host))


def controller_of(planned: PlannedService) -> PlannedService:
    return planned if isinstance(planned.spec, Controller) else planned.upstreams[0]


def workers_of(planned: PlannedService) -> "list[PlannedService[Worker]]":
    return of_kind(planned.upstreams, Worker)


def listening(workers: Iterable[PlannedService]) -> list[str]:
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
        return [controller_call(planned)]

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [planned.port]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        if planned.listener:
            workers = workers_of(planned)
            yield controller_call(planned)
            yield trial(fastchat.registry, planned.host, REGISTRY, read_by=["fastchat.registry"], also_for=workers)(
                url=planned.url, expected=listening(workers), timeout=REJOIN_SECONDS
            )


class Member(Service):
    """A service that belongs to a controller."""

    controller: str | None = None

    def find_controller(self, declared: DeclaredService, directory: ServicesByKind) -> DeclaredService:
        controllers = {controller.host: controller for controller in declared_of_kind(directory, Controller)}
        if not controllers:
            raise Invalid(
                "there is no controller in the inventory",
                'Add {"kind": "fastchat_controller"} to the `serve` of one host.',
            )
        if self.controller and self.controller not in controllers:
            raise Invalid(f"{self.controller!r} has no controller", suggest(self.controller, controllers), "controller")
        if len(controllers) == 1:
            return next(iter(controllers.values()))
        if chosen := controllers.get(self.controller or declared.host):
            return chosen
        raise Invalid("there are several controllers", f'Set "controller" to one of: {", ".join(controllers)}.')

    def depends_on(self, upstreams: list[Peer]) -> list[Peer]:
        return upstreams[:1]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        if controller_of(planned).listener:
            yield controller_call(planned)
        yield from super().trials(planned)


def workers_under(controller: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
    def belongs(worker: DeclaredService[Worker]) -> bool:
        try:
            return worker.spec.find_controller(worker, directory) is controller
        except Invalid:  # reported at the worker
            return False

    return [worker for worker in declared_of_kind(directory, Worker) if belongs(worker)]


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


class Worker(Member, Backend):
    kind = "fastchat_worker"
    inventory_key = "fastchat_workers"
    default_port = 21002
    generate_check = CHECKS[GENERATE]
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

    conv_template: Name | None = None
    drain_timeout: Seconds = 120

    def auto_class(self, planned: PlannedService, gpus: list[Gpu]) -> str:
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
        yield from fastchat_loading.of_environment(self.env, lock)
        if _has_own_loader(given):
            yield from fastchat_loading.of_loader(given, lock)
            return
        auto_class = self.auto_class(planned, gpus)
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
        return [self.model_refs()[0].id, self.revision, self.cache_tokens, vars(_load_options(*self.args))]

    def _memory_flag(self, planned: PlannedService) -> list[str]:
        """Without it, FastChat fills the first GPU to 85% and leaves it no room for its share of the KV cache."""
        limit = planned.memory_limit.mib if planned.memory_limit else None
        return ["--max-gpu-memory", f"{limit}MiB"] if limit and not _load_options(*self.args).max_gpu_memory else []

    def _dtype_flag(self, planned: PlannedService) -> list[str]:
        size = planned.sizes.get(self.model_refs()[0])
        needed = size and fastchat_loading.needs_bfloat16(size, planned.lock, planned.gpus)
        return ["--dtype", "bfloat16"] if needed and not _load_options(*self.args).dtype else []

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        return [self.find_controller(declared, directory)]

    def process(self, planned: PlannedService) -> Process:
        path = str(self.folder(planned))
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
        return part_process(planned, "worker", arguments, env)

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        trials = super().preflight_trials(planned)
        if self.conv_template and self.conv_template != OWN_TEMPLATE:
            python = f"{planned.stack}/bin/python"
            trials.append(trial(fastchat.template, planned.host)(python=python, name=self.conv_template, timeout=60))
        return trials

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        gate = trial(fastchat_gates.worker, planned.host)(
            url=planned.url,
            controller_url=controller_of(planned).url,
            flag=str(planned.layout.draining(self.name)),
            samples=self.gate_samples(planned.ignored),
            timeout=self.sample.timeout,
        )
        return [gate]

    def drain_action(self, planned: PlannedService) -> Trial:
        return trial(drain.worker, planned.host)(
            url=planned.url,
            controller_url=controller_of(planned).url,
            flag=str(planned.layout.draining(self.name)),
            timeout=self.drain_timeout,
        )

    def pools(self, planned: PlannedService) -> list[str]:
        return [f"{name} under {controller_of(planned).host}" for name in self.served_names(planned.managed)]

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [planned.port]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        yield from super().trials(planned)
        for host in {planned.host, *(client.host for client in planned.clients)} if planned.listener else ():
            checks = ["fastchat.worker-address", *["fastchat.registry"] * (host == planned.host)]
            yield trial(fastchat.worker, host, FROM.of(host), read_by=checks)(url=planned.url, timeout=CALL_SECONDS)

    def task_trial(self, planned: PlannedService, task: str) -> Trial[Generation] | Trial[Embedding]:
        """On the host, it first makes sure that this is the running worker's task."""
        declared, pid, sample = self.task_of(planned), planned.listener.pid if planned.listener else None, self.sample
        if task == GENERATE:
            return trial(fastchat_tasks.generate, planned.host, GENERATION)(
                url=planned.url, prompt=sample.prompt, declared=declared, pid=pid, timeout=sample.timeout
            )
        return trial(fastchat_tasks.embed, planned.host, EMBEDDING)(
            url=planned.url, texts=sample.texts, declared=declared, pid=pid, timeout=sample.timeout
        )

    def silence_rests_on(self, planned: PlannedService, results: Results) -> tuple[str, ...]:
        status = results(planned, FROM.of(planned.host))
        return ("fastchat.worker-address",) if status and status["error"] else ()
