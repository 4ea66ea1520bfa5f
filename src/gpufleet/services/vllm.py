"""vLLM: one model behind the OpenAI API, split over its GPUs by tensor parallelism."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Self

from packaging.version import Version
from pydantic import model_validator

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.protocol.results import Verdict
from gpufleet.agent.trials import vllm
from gpufleet.errors import PlanProblem
from gpufleet.services import own_code, vllm_flags
from gpufleet.services.base import (
    LOOPBACK,
    Label,
    PlannedService,
    Process,
    Results,
    Trial,
    gpu_variables,
    launcher,
    trial,
)
from gpufleet.services.memory import Need, gib, mib
from gpufleet.services.obstacles import Obstacle
from gpufleet.services.spans import Follower, Spanning
from gpufleet.services.vllm_flags import Given
from gpufleet.services.vllm_loading import of_architecture, of_quantization, release_of, unsplittable
from gpufleet.services.vllm_memory import BF16, CONTEXT_MIB, Footprint
from gpufleet.settings import Invalid, Seconds
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import NOT_TOLD
from gpufleet.stacks.lock import Lockfile

LAUNCHER, GUARD = "start_vllm.py", "vllm_guard.py"
SETTINGS = Label[Verdict]("settings")
RUNNERS = {GENERATE: "generate", EMBED: "pooling"}
# The first of our releases that does.
TAKES_UUIDS = PROBES_ITS_WORKERS = Version("0.35")
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # FlashInfer would fetch kernels that no lock names. Where that fails, vLLM takes those that it can compile.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "none:",
}


def _by_index(planned: PlannedService) -> bool:
    """Older releases read CUDA_VISIBLE_DEVICES as numbers."""
    return planned.lock is not None and release_of(planned.lock) < TAKES_UUIDS


class VllmFollower(Follower):
    kind = "vllm"
    default_port = 8100


class Vllm(Spanning):
    kind = "vllm"
    follower = VllmFollower
    default_port = 8100
    generate_check = "vllm.generate"
    reserved_flags = vllm_flags.RESERVED
    load_gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")

    # A first start compiles the model and some kernels.
    start_timeout: Seconds = 1800

    @model_validator(mode="after")
    def _leaves_ours(self) -> Self:
        Given.of(self.args)
        for name in self.env.keys() & vllm_flags.RESERVED_VARIABLES.keys():
            raise Invalid("it would replace gpufleet's key", vllm_flags.RESERVED_VARIABLES[name], key=f"env.{name}")
        return self

    @classmethod
    def means_flag(cls, word: str, flag: str) -> bool:
        return vllm_flags.means(word, flag)

    def _has_flag(self, flag: str) -> bool:
        return vllm_flags.value_of(self.args, flag) is not None

    @property
    def given(self) -> Given:
        return Given.of(self.args)

    @property
    def ranks(self) -> int:
        """How many processes each layer is split over."""
        return self.gpu_request().count

    # What the plan can tell

    def _footprint(self, planned: PlannedService, gpus: list[Gpu]) -> Footprint:
        return Footprint(self.size(planned), self.given, gpus, self.ranks, self.cache_tokens, self.span)

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        return self._footprint(planned, gpus).need()

    def memory_settings(self, planned: PlannedService) -> object:
        return self.model_dump(include={"model", "revision", "cache_tokens", "share_gpus", "span_hosts"}) | asdict(
            self.given
        )

    def memory_bound(self, planned: PlannedService, need: Need, room: list[int]) -> int:
        return self._footprint(planned, planned.gpus).bound(min(room), self.share_gpus)

    def gpu_incompatibility(self, gpu: Gpu) -> str | None:
        if self.given.dtype == "bfloat16" and gpu.capability < BF16:
            return "--dtype bfloat16 needs compute capability 8.0; without that flag, vLLM takes a type that it has"
        return None

    def _lacks_kernels(self, planned: PlannedService) -> bool:
        return not planned.gpus and bool(planned.lock and planned.lock.cuda)

    def placement_errors(self, planned: PlannedService) -> Iterator[PlanProblem]:
        yield from super().placement_errors(planned)
        size = self.size(planned)
        if self._lacks_kernels(planned) and "PYTHONPATH" not in self.env:  # which may bring a platform plugin
            message = f"{self.name}: vLLM's wheel has kernels only for GPUs, and it would run on the CPU"
            yield PlanProblem(self.generate_check, message, 'Give it a GPU, or use "kind": "llamacpp".')
        elif reason := unsplittable(size, self.ranks):
            able = [str(count) for count in range(1, 17) if not unsplittable(size, count)]
            yield PlanProblem(self.generate_check, f"{self.name}: {reason}", f"Give it {' or '.join(able)} GPUs.")
        elif "gpu.memory" not in planned.ignored or size.error:
            for message, fix in self._memory_errors(self._footprint(planned, planned.gpus)):
                yield PlanProblem("gpu.memory", f"{self.name}: {message}", fix)

    def _memory_errors(self, footprint: Footprint) -> Iterator[tuple[str, str]]:
        given, least = footprint.given, footprint.least()
        if not least.has_weights:
            is_final = not (least.unknown or "").startswith(NOT_TOLD)  # a deploy plans again after the download
            if footprint.gpus and self.share_gpus and given.share is None and is_final:
                fix = 'Name it, as in "args": ["--gpu-memory-utilization", "0.3"].'
                yield f"its share of a shared GPU is unknown: {least.unknown}", fix
            return
        cache = footprint.cache_mib(given.context or 0)
        if footprint.gpus and given.cache_bytes and mib(given.cache_bytes) < cache:
            message = f"--kv-cache-memory-bytes is less than the {cache} MiB of one text of --max-model-len"
            yield message, "Raise the first, or lower the second."
        elif footprint.gpus and given.share and least.mib[0] - CONTEXT_MIB > given.share * footprint.capacity_mib:
            has = gib(int(given.share * footprint.capacity_mib))
            message = f"--gpu-memory-utilization {given.share:g} gives it {has}, and it needs about"
            yield (
                f"{message} {gib(least.mib[0] - CONTEXT_MIB)} ({least.parts})",
                "Raise that share, or remove the flag.",
            )

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        yield from of_quantization(self.size(planned), lock, gpus)
        yield from of_architecture(self.size(planned), lock)

    def vectors_folder(self, planned: PlannedService) -> str | None:
        cut = self._has_flag("--pooler-config") or not planned.managed
        return None if cut else str(self.folder(planned))

    def remarks(self, planned: PlannedService) -> Iterator[PlanProblem]:
        yield from super().remarks(planned)
        if self._has_flag("--trust-remote-code") and self.size(planned).own_code:
            yield own_code.note(self.name, self.model, self.size(planned), planned.layout.user)
        if self._lacks_kernels(planned) and "PYTHONPATH" in self.env:
            message = f"{self.name}: vLLM's wheel has no kernels for the CPU, so a plugin on PYTHONPATH must bring them"
            yield PlanProblem(self.generate_check, message, "")
        if bound := planned.memory_limit and planned.memory_limit.mib:
            footprint = self._footprint(planned, planned.gpus)
            if (context := footprint.context_within(bound)) is not None:
                message = f"{self.name}: its cache holds about {context} of the model's {footprint.size.context} tokens"
                more = "raise cache_tokens" if self.share_gpus else "give it more GPUs"
                more = "raise that part of args" if self.given.cache_bytes or self.given.share else more
                fix = f"For longer texts, {more}. --max-model-len in args makes a length certain."
                yield PlanProblem("gpu.memory", f"{message}, so vLLM will shorten its context", fix)

    # Its process

    def _parallel_flags(self, planned: PlannedService) -> list[str]:
        """Layers are dealt among hosts, since that sends the least between them."""
        flags = ["--tensor-parallel-size", str(self.ranks)]
        if planned.members:
            head, rank, hosts = planned.members[0], planned.members.index(planned), str(self.span)
            flags += ["--pipeline-parallel-size", hosts, "--distributed-executor-backend", "mp", "--nnodes", hosts]
            flags += ["--master-addr", head.link.ip if head.link else "?"]
            flags += ["--master-port", str(head.ports["master_port"]), "--node-rank", str(rank)]
            flags += ["--headless"] * bool(rank)
        return flags

    def _memory_flags(self, planned: PlannedService) -> list[str]:
        """With `auto`, vLLM shortens a context that its cache cannot hold, and does not refuse to start."""
        given, bound = self.given, planned.memory_limit and planned.memory_limit.mib
        flags = [] if given.context else ["--max-model-len", "auto"]
        if not bound or given.share is not None:
            return flags
        footprint = self._footprint(planned, planned.gpus)
        flags += ["--gpu-memory-utilization", f"{max(bound / footprint.capacity_mib, 0.001):.4f}"]
        # Otherwise it measures its own use, and counts what a neighbour takes meanwhile.
        if self.share_gpus and not given.cache_bytes and footprint.paged_cache_bytes:
            flags += ["--kv-cache-memory-bytes", str(footprint.paged_cache_bytes)]
        return flags

    def _arguments(self, planned: PlannedService) -> list[str]:
        """Those of `vllm serve`, but for `args`."""
        return [
            str(self.folder(planned)),
            *("--served-model-name", *self.served_names(planned.managed)),
            *("--host", planned.bind, "--port", str(planned.port)),
            *(["--runner", RUNNERS[self.task]] if self.task else []),
            *self._parallel_flags(planned),
            *self._memory_flags(planned),
            *(["--middleware", "vllm_guard.RequireKey"] if self.key_file(planned) else []),
            *("--disable-access-log-for-endpoints", "/health,/health_generate,/metrics"),
        ]

    def _network(self, planned: PlannedService) -> dict[str, str]:
        """Its ranks would listen on the host's public address, which it finds by a route to a public DNS server."""
        ip, interface = (planned.link.ip, planned.link.interface or "?") if planned.link else (LOOPBACK, "lo")
        # NCCL takes a bare name as the beginning of names: eth1 would be eth10 too.
        exact = f"={interface}" if planned.link else interface
        return {"VLLM_HOST_IP": ip, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": exact}

    def _environment(self, planned: PlannedService) -> dict[str, str]:
        compilers = {"CC": f"{planned.stack}/bin/gcc", "CXX": f"{planned.stack}/bin/g++"}
        # vLLM takes an empty list for GPUs that are yet to be assigned.
        gpus = gpu_variables(planned.gpus, _by_index(planned)) if planned.gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
        return gpus | OFFLINE | self._network(planned) | compilers

    def health_page(self, planned: PlannedService) -> str:
        """/health stays 200 with a frozen worker. Only newer releases have the page that does not."""
        has_page = planned.lock and release_of(planned.lock) >= PROBES_ITS_WORKERS
        return "/health_generate?timeout_s=7" if has_page else "/health"

    def process(self, planned: PlannedService) -> Process:
        own = {
            # Its other caches are under HOME, which is its working directory.
            "VLLM_CACHE_ROOT": f"{planned.work}/.cache/vllm",
            "TORCHINDUCTOR_CACHE_DIR": f"{planned.work}/.cache/torchinductor",
            "TMPDIR": f"{planned.work}/tmp",
            # The same folder. A socket's path may have 107 bytes, which a deep prefix exceeds.
            "VLLM_RPC_BASE_PATH": "/proc/self/cwd/tmp",
            # Or else its processes write their titles over the variable that tells whose they are.
            "SPT_NOENV": "1",
        }
        key = {"GPUFLEET_KEY_FILE": file} if (file := self.key_file(planned)) else {}
        start = [f"{planned.stack}/bin/python", f"{planned.files}/{LAUNCHER}", f"{planned.stack}/bin/vllm", "serve"]
        return Process(
            [*start, *self._arguments(planned)],
            self._environment(planned) | own | key,
            {name: launcher(name) for name in (LAUNCHER, GUARD)},
            by_index=_by_index(planned),
        )

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        settings = trial(vllm.settings, planned.host, SETTINGS)(
            runtime=planned.interpreter,
            arguments=[*self._arguments(planned), *self.args],
            with_model=own_code.CHECK not in planned.ignored,
            env=self._environment(planned) | self.env,
            timeout=self.start_timeout,
        )
        return [settings]

    def preflight_problems(self, planned: PlannedService, results: Results) -> Iterator[PlanProblem]:
        found = results(planned, SETTINGS)
        if found and (fault := found["fault"]):
            fix = "Correct its args, or its model."
            if "trust_remote_code" in fault:
                fix = 'If you trust the code that the model brings, add "--trust-remote-code" to args.'
            yield PlanProblem("service.config", f"vLLM refuses its settings: {fault}", f"{fix} No service was touched.")
