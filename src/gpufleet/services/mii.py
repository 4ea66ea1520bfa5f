"""DeepSpeed-MII: ranks on the GPUs, a load balancer before them, and a REST gateway before that."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from packaging.version import Version
from pydantic import JsonValue, model_validator

from gpufleet.agent.probe.model_task import GENERATE
from gpufleet.agent.protocol.results import Generation
from gpufleet.agent.trials import mii
from gpufleet.errors import PlanProblem, suggest
from gpufleet.services.base import (
    Listens,
    LoadsOps,
    PlannedService,
    Process,
    Trial,
    answers_trial,
    launcher,
    trial,
)
from gpufleet.services.language import GENERATION, LanguageService
from gpufleet.services.memory import CACHE_TOKENS, HEADROOM_MIB, TRIAL_MIB, Need, Storage, language_model
from gpufleet.services.obstacles import Obstacle, of_architecture
from gpufleet.settings import Count, Invalid, Port, is_loopback
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Listener
from gpufleet.stacks.cuda import OPS_FROM_AMPERE
from gpufleet.stacks.lock import Lockfile

LAUNCHER = "start_mii.py"
# It answers with no model behind it.
HEALTH_PAGE = "/healthz"
# As DeepSpeed's inference/v2/engine_factory.py has them, each with the first of our releases that does.
FAMILIES = dict.fromkeys(
    ("falcon", "llama", "mistral", "mixtral", "opt", "phi", "phi3", "qwen", "qwen2", "qwen2_moe"), "0"
) | {"exaone4": "0.20.3"}
# What mii.serve takes that gpufleet does not decide.
OPTIONS = (
    "inference_engine_config",
    "max_length",
    "profile_model_time",
    "quantization_mode",
    "restful_processes",
    "sync_debug",
    "tokenizer",
)
# MII fills a GPU with KV cache, up to a reserve. Its own 1 GB would leave --deep no room to try the GPU.
RESERVE_MIB = HEADROOM_MIB + TRIAL_MIB
BLOCK_TOKENS = 64
DEFAULT_PORTS = {"port": 51080, "grpc_port": 50050, "zmq_port": 25555, "torch_port": 29500}


class Mii(LanguageService, Listens, LoadsOps):
    kind = inventory_key = extra = "mii"
    default_port = DEFAULT_PORTS["port"]
    generate_check = "mii.generate"
    tasks = (GENERATE,)
    no_text = "does not generate, whatever /healthz says"
    other_ports_bind = "0.0.0.0"
    # Only MoE models load cutlass_ops, but a model's family may be unknown until the stack is there to download it.
    ops = OPS_FROM_AMPERE

    replicas: Count = 1
    grpc_port: Port | None = None
    zmq_port: Port | None = None
    torch_port: Port | None = None
    config: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.args:
            raise Invalid("MII has no command line", "Give its options in config.", key="args")
        if self.task == "embed":
            raise Invalid("MII only generates", "Serve embeddings with a FastChat worker.", key="task")
        for key in self.config.keys() - set(OPTIONS):
            raise Invalid("gpufleet decides this, or MII has no such option", suggest(key, OPTIONS), f"config.{key}")
        engine = self.config.get("inference_engine_config", {})
        if not isinstance(engine, dict) or not isinstance(engine.get("state_manager", {}), dict):
            raise Invalid("it and its state_manager are dicts", "Give dicts.", key="config.inference_engine_config")
        if self.gpu_request().count % self.replicas:
            raise Invalid("the GPUs cannot be divided among them", "Give each replica as many GPUs.", key="replicas")
        for key, port in self.all_ports(self.fixed_ports()):
            if port > 65535:
                raise Invalid(f"MII would count on from it to {port}", "Give a lower port.", key=key)
        return self

    @property
    def _ranks(self) -> int:
        """How many GPUs one replica spans."""
        return self.gpu_request().count // self.replicas

    def fixed_ports(self) -> dict[str, int]:
        return {key: port for key in DEFAULT_PORTS if (port := getattr(self, key))}

    def wanted_ports(self) -> dict[str, int]:
        return DEFAULT_PORTS | self.fixed_ports()

    def all_ports(self, ports: Mapping[str, int]) -> list[tuple[str, int]]:
        """The balancer's port is followed by one for each rank."""
        counted = {
            "grpc_port": range(self.gpu_request().count + 1),
            "zmq_port": range(self.replicas),
            "torch_port": range(0, 100 * self.replicas, 100),
        }
        return [(key, first + offset) for key, first in ports.items() for offset in counted.get(key, [0])]

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        return (
            None
            if is_loopback(listener.address)
            else f"its REST gateway, /terminate too, is open on {listener.address} with no key"
        )

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [port for _, port in self.all_ports(planned.ports)]

    def gpu_incompatibility(self, gpu: Gpu) -> str | None:
        if gpu.capability[0] in (8, 9):
            return None
        return "MII's prebuilt kernels are for compute capability 8.0 to 9.0"

    def placement_errors(self, planned: PlannedService) -> Iterator[PlanProblem]:
        yield from super().placement_errors(planned)
        size, instead = self.size(planned), "Serve this model with a FastChat worker."
        families = [
            name
            for name, first in FAMILIES.items()
            if planned.lock and Version(planned.lock.version_of("deepspeed") or "0") >= Version(first)
        ]
        if not planned.gpus:
            yield PlanProblem(
                "mii.generate", f"{self.name}: MII cannot serve on a CPU", f"Give the host a GPU. Or: {instead}"
            )
        if self.task_of(planned) == "embed":
            yield PlanProblem(
                "mii.generate", f"{self.name}: its files are an embedding model's, and MII only generates", instead
            )
        elif size.family and size.family not in families:
            message = f"{self.name}: MII does not serve {size.family} models, only {', '.join(families)}"
            yield PlanProblem("mii.generate", message, instead)
        elif size.heads % self._ranks:
            message = f"{self.name}: the model's {size.heads} attention heads cannot be split over {self._ranks} GPUs"
            yield PlanProblem("mii.generate", message, "Change the number of its GPUs, or of replicas.")

    def auto_class(self, planned: PlannedService, gpus: list[Gpu]) -> str:
        """Its tokenizer is loaded with the model's own code, and so is the config that this reads."""
        return "AutoConfig"

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        """DeepSpeed has the models' code itself, and asks transformers only for the config."""
        size = self.size(planned)
        yield from of_architecture(size, lock, "AutoConfig", runs_own_code=False)
        if size.quantization is not None or size.has_fp8:
            yield Obstacle(
                f"its weights are quantized ({size.quantization or 'no named method'}), and MII reads only plain ones",
                'Serve the model that it was made from, if need be with "quantization_mode": "wf6af16" in config.',
            )
        if size.kv_heads and max(size.kv_heads, self._ranks) % min(size.kv_heads, self._ranks):
            message = f"its {size.kv_heads} KV heads cannot be split over {self._ranks} GPUs"
            yield Obstacle(message, "Change the number of its GPUs, or of replicas.")

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        size = self.size(planned)
        # Its cache drops nothing that has left a window. With fewer KV heads than ranks, each rank has a whole one.
        copies = math.ceil(self._ranks / size.kv_heads) if size.kv_heads else 1
        weight_bytes = 6 / 8 if self.config.get("quantization_mode") == "wf6af16" else 2
        return language_model(
            size,
            Storage(weight_bytes, cache_bytes=2, cached_values=size.cached_values * copies),
            len(gpus),
            split=self._ranks,
            tokens=self.cache_tokens,
            headroom=HEADROOM_MIB if self.share_gpus else RESERVE_MIB,
            advice="Give each replica more or emptier GPUs, or fewer cache_tokens.",
        )

    def memory_settings(self, planned: PlannedService) -> object:
        return self.model_dump(include={"model", "revision", "cache_tokens", "replicas", "config", "share_gpus"})

    def _engine(self) -> dict[str, Any]:
        """On a shared GPU it takes only the cache that the estimate counts."""
        blocks = math.ceil((self.cache_tokens or CACHE_TOKENS) / BLOCK_TOKENS)
        memory = (
            {"mode": "allocate", "size": blocks} if self.share_gpus else {"mode": "reserve", "size": RESERVE_MIB << 20}
        )
        given: Any = self.config.get("inference_engine_config", {})
        return {**given, "state_manager": {"memory_config": memory, **given.get("state_manager", {})}}

    def _options(self, planned: PlannedService) -> dict[str, Any]:
        ids = [gpu.index for gpu in planned.gpus]
        return {
            "model_name_or_path": str(self.folder(planned)),
            "deployment_name": self.name,
            "tensor_parallel": self._ranks,
            "replica_num": self.replicas,
            # Physical ids: MII discards CUDA_VISIBLE_DEVICES.
            "device_map": {
                "localhost": [ids[first : first + self._ranks] for first in range(0, len(ids), self._ranks)]
            },
            "hostfile": f"{planned.files}/hostfile",
            "port_number": planned.ports["grpc_port"],
            "zmq_port_number": planned.ports["zmq_port"],
            "torch_dist_port": planned.ports["torch_port"],
            "enable_restful_api": True,
            "restful_api_host": planned.bind,
            "restful_api_port": planned.port,
            **self.config,
            "inference_engine_config": self._engine(),
        }

    def process(self, planned: PlannedService) -> Process:
        return Process(
            [
                f"{planned.stack}/bin/python",
                f"{planned.files}/{LAUNCHER}",
                f"{planned.files}/mii.json",
                str(self.start_timeout),
            ],
            {
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
                "MII_CACHE_PATH": f"{planned.work}/mii",
                "TMPDIR": str(planned.work),
                "HF_HUB_OFFLINE": "1",
            },
            {
                "mii.json": json.dumps(self._options(planned), indent=1) + "\n",
                "hostfile": f"localhost slots={max((gpu.index for gpu in planned.gpus), default=0) + 1}\n",
                LAUNCHER: launcher(LAUNCHER),
            },
            by_index=True,
        )

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        if self.generate_check in planned.ignored:
            return [answers_trial(planned, HEALTH_PAGE, [200])]
        url, sample = f"{planned.url}/mii/{self.name}", self.sample
        return [trial(mii.ready, planned.host)(url, sample.prompt, sample.expected, sample.timeout)]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        return [answers_trial(planned, HEALTH_PAGE, [200])] if planned.listener else []

    def task_trial(self, planned: PlannedService, task: str) -> Trial[Generation]:
        return trial(mii.examine, planned.host, GENERATION)(
            url=f"{planned.url}/mii/{self.name}",
            health_url=planned.url + HEALTH_PAGE,
            prompt=self.sample.prompt,
            timeout=self.sample.timeout,
        )

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        body = json.dumps({"prompts": ["The capital of France is"], "max_new_tokens": 20})
        words = [f"{planned.url}/mii/{self.name}", "-H", "Content-Type: application/json", "-d", body]
        return f"Generate with {self.name}", list(map(shlex.quote, words))
