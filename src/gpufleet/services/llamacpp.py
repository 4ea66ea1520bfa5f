"""llama.cpp's server, for CPUs and GPUs."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from pydantic import model_validator

from gpufleet.agent.probe.model_task import EMBED
from gpufleet.agent.protocol.results import CommandOutput
from gpufleet.agent.trials import program
from gpufleet.errors import PlanProblem
from gpufleet.services.base import Label, PlannedService, Process, Results, Trial, gpu_variables, trial
from gpufleet.services.gguf import RunsGguf
from gpufleet.services.memory import CACHE_TOKENS, HEADROOM_MIB, STATE_BYTES, Need, gib, mib
from gpufleet.services.obstacles import Obstacle
from gpufleet.services.openai import OpenAIEngine
from gpufleet.settings import Invalid
from gpufleet.snapshot.gguf import Gguf, Layer
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

FLAGS, VOCABULARY = Label[CommandOutput]("flags"), Label[CommandOutput]("vocabulary")
SLOTS, BATCH, CELL_PADDING = 4, 512, 256
# For the prompts of idle slots. Its own default is 8 GiB, whatever the host has.
PROMPT_CACHE_MIB = 1024
ALL_LAYERS = 9999
HTTP_THREADS = 256
# Earlier builds would take a list of names for one. Every build answers to any name.
LISTS_NAMES = 9222
# It has --fit, and counts the output among --gpu-layers. An earlier one offloads that last.
FITS = 7700
CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32}
CACHE_BYTES |= {"q4_0": 18 / 32, "iq4_nl": 18 / 32}

CONTEXT, PARALLEL, GPU_LAYERS = "-c --ctx-size", "-np --parallel", "-ngl --gpu-layers --n-gpu-layers"
UBATCH, CPU_EXPERTS, TENSOR_SPLIT = "-ub --ubatch-size", "-ncmoe --n-cpu-moe", "-ts --tensor-split"
UNIFIED, NOT_UNIFIED = "-kvu --kv-unified", "-no-kvu --no-kv-unified"
MOVES_WEIGHTS, OVERRIDES = "-ot --override-tensor", "--override-kv"
ADDS_WEIGHTS = "-md --model-draft --spec-draft-model -mm --mmproj --lora --lora-scaled"
RESERVED = {
    "model": "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo --models-dir "
    "--models-preset",
    "model_names": "-a --alias",
    "listen": "--host",
    "port": "--port",
    "api_key": "--api-key --api-key-file",
    "gpus": "-dev --device -devd --device-draft --spec-draft-device",
    "task": "--embedding --embeddings",
    # They would download, open more than the API, hide it from gpufleet, change what was planned, or exit.
    "": "-hft --hf-token -hfd -hfrd --hf-repo-draft --spec-draft-hf -mmu --mmproj-url --ui --webui --path --tools "
    "--ui-mcp-proxy --webui-mcp-proxy --api-prefix --ssl-key-file --ssl-cert-file --reuse-port --rerank --reranking "
    "--rpc -fit --fit --sleep-idle-seconds -h --help --usage --version --license --list-devices -cl --cache-list "
    "--completion-bash",
}
# Each sets a model, a port and sizes.
PRESET = r"--(embd|fim|gpt-oss|vision)-.*-(default|spec)"


@dataclass(frozen=True)
class Sizes:
    """What decides its memory. Each is as `args` has it, or else gpufleet's choice, which the command then states."""

    tokens: int
    """Of all slots together."""
    slots: int
    unified: bool
    """The slots share the cache, and do not get a part each."""
    batch: int
    gpu_layers: int


class Offloaded(NamedTuple):
    """A layer on a GPU, and its bytes there."""

    gpu: int
    weights: int
    cache: float
    is_output: bool


def _padded(cells: int) -> int:
    return cells + -cells % CELL_PADDING


def _build(planned: PlannedService) -> int:
    version = planned.lock.version_of("llama.cpp") if planned.lock else None
    return int(version) if version and version.isdigit() else LISTS_NAMES


def _refusal(result: CommandOutput | None) -> str | None:
    if not result or not result["status"]:
        return None
    error = re.search(r"(?m)(^error|error loading model).*", result["output"])
    return error[0] if error else f"exit status {result['status']}: {' '.join(result['output'].split())[-300:]}"


class LlamaCpp(RunsGguf, OpenAIEngine):
    kind = "llamacpp"
    default_port = 8180
    generate_check = "llamacpp.generate"
    page_statuses = (401, 404)
    load_gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    reserved_flags = {flag: key for key, flags in RESERVED.items() for flag in flags.split()}

    @classmethod
    def means_flag(cls, word: str, flag: str) -> bool:
        """Its parser takes no abbreviations, and reads _ as -."""
        return word.partition("=")[0].replace("_", "-") == flag

    def _values(self, flags: str) -> list[str]:
        """The word after each of those flags in `args`."""
        pairs = zip(self.args, [*self.args[1:], ""], strict=False)
        return [value for word, value in pairs if any(self.means_flag(word, flag) for flag in flags.split())]

    def _value(self, flags: str, default: str = "") -> str:
        return [default, *self._values(flags)][-1]

    def _number(self, flags: str, default: int) -> int:
        """Below 0 it would choose for itself, and so gpufleet does."""
        value = self._value(flags)
        return int(value) if re.fullmatch("[0-9]{1,9}", value) else default

    @model_validator(mode="after")
    def _nothing_unseen(self) -> Self:
        for name in (name for name in self.env if name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))):
            fix = "Use api_key." if "API_KEY" in name else "Give its flag in args."
            raise Invalid("gpufleet would not see this setting", fix, key=f"env.{name}")
        for word in (word for word in self.args if re.match(r"--?[a-z][\w-]* ", word)):
            raise Invalid(f"{word!r} is no flag", "Give a flag and its value as two words.", key="args")
        for word in (word for word in self.args if re.fullmatch(PRESET, word.replace("_", "-"))):
            raise Invalid(f"{word} would replace the model and the port", "Use model.", key="args")
        for flags in (CONTEXT, PARALLEL, UBATCH, CPU_EXPERTS, GPU_LAYERS):
            pattern = {GPU_LAYERS: "-1|all|auto|[0-9]{1,9}", PARALLEL: "-1|[1-9][0-9]{0,2}"}.get(flags, "[0-9]{1,9}")
            if not all(re.fullmatch(pattern, value) for value in self._values(flags)):
                flag = flags.split()[1]
                raise Invalid(f"{flag} needs a count", f'Give it as a word of its own: ["{flag}", "8"].', key="args")
        if self.cache_tokens and self._values(CONTEXT):
            raise Invalid("it is given beside --ctx-size in args", "Keep one of the two.", key="cache_tokens")
        return self

    def _sizes(self, planned: PlannedService, gpus: list[Gpu]) -> Sizes:
        context = self.size(planned).context or CACHE_TOKENS
        slots, longest = self._number(PARALLEL, SLOTS), min(context, CACHE_TOKENS)
        tokens = self._number(CONTEXT, self.cache_tokens or slots * longest) or context
        # As with its own default for the slots, -1, which also overrules --no-kv-unified.
        unified = bool(self._values(UNIFIED)) or self._value(PARALLEL, "-1") == "-1"
        unified = unified and (self._value(PARALLEL) == "-1" or not self._values(NOT_UNIFIED))
        # A text to embed must fit one batch.
        batch = self._number(UBATCH, 0) or (min(longest, tokens) if self.task_of(planned) == EMBED else BATCH)
        return Sizes(tokens, slots, unified, batch, self._number(GPU_LAYERS, ALL_LAYERS) if gpus else 0)

    def _shares(self, gpus: list[Gpu]) -> list[float]:
        """By default it would split by the memory that happens to be free."""
        if self._value("-sm --split-mode") == "none":
            return [float(index == self._number("-mg --main-gpu", 0) % len(gpus)) for index in range(len(gpus))]
        given = [float(share) for share in re.findall(r"[0-9]*\.?[0-9]+", self._value(TENSOR_SPLIT))]
        given = [*given, *[0.0] * len(gpus)][: len(gpus)]
        return given if any(given) else [max(1, round(gpu.total_mib / 1024)) for gpu in gpus]

    def _flags(self, planned: PlannedService) -> list[str]:
        """All but those that need the key or a GPU to be parsed."""
        sizes, names = self._sizes(planned, planned.gpus), self.served_names(planned.managed)
        lists_names = _build(planned) >= LISTS_NAMES
        flags = ["--model", str(self.model_file(planned)), "--alias", ",".join(names) if lists_names else names[-1]]
        flags += ["--host", planned.bind, "--port", str(planned.port)]
        flags += ["--metrics", "--no-webui", "--offline"] + ["--fit", "off"] * (_build(planned) >= FITS)
        flags += [] if self._values("--jinja --no-jinja") else ["--jinja"]  # for tool calls
        defaults: dict[str, object] = {
            CONTEXT: sizes.tokens,
            PARALLEL: sizes.slots,
            "-cram --cache-ram": PROMPT_CACHE_MIB,
        }
        if self.task_of(planned) == EMBED:
            flags.append("--embeddings")
            defaults |= {UBATCH: sizes.batch, "-b --batch-size": sizes.batch, "-cram --cache-ram": 0}
        if planned.gpus:
            defaults[GPU_LAYERS] = sizes.gpu_layers
        if self.endpoint(planned):  # in older builds a health check waits for a thread, and each queued request has one
            defaults["--threads-http"] = HTTP_THREADS
        if planned.gpus[1:]:
            defaults[TENSOR_SPLIT] = ",".join(f"{share:g}" for share in self._shares(planned.gpus))
        for spellings, value in defaults.items():
            flags += [] if self._values(spellings) else [spellings.split()[:2][-1], str(value)]
        return flags + ["--kv-unified"] * (sizes.unified and not self._values(UNIFIED))

    def health_page(self, planned: PlannedService) -> str:
        """Unlike /health it needs the key, and unlike /slots it does not wait for the end of a long prompt's batch."""
        return "/props"

    def process(self, planned: PlannedService) -> Process:
        # With its devices named, it ends where CUDA fails, and does not fall back to the CPU or take up Vulkan.
        devices = ",".join(f"CUDA{index}" for index in range(len(planned.gpus))) or "none"
        command = [f"{planned.stack}/bin/llama-server", *self._flags(planned), "--device", devices]
        command += ["--api-key-file", key] if (key := self.key_file(planned)) else []
        # At a failed assertion it would start gdb, whose output pushes the cause out of the log's end.
        return Process(command, gpu_variables(planned.gpus) | {"GGML_NO_BACKTRACE": "1"}, files={})

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        # It parses in order, and exits at --version. A last flag that lacks its value takes --alias for it.
        commands = {FLAGS: ["llama-server", *self._flags(planned), *self.args, "--alias", FLAGS.name, "--version"]}
        # This reads no weights, and fails as the server would at an architecture or a tokenizer that is too new.
        if self.size(planned).gguf_files and "model.loadable" not in planned.ignored and not self._values(OVERRIDES):
            commands[VOCABULARY] = ["llama-tokenize", "--model", str(self.model_file(planned)), "--prompt", "a"]
        return [
            trial(program.run, planned.host, label)(
                planned.interpreter, [f"{planned.stack}/bin/{name}", *words], self.env, self.start_timeout
            )
            for label, (name, *words) in commands.items()
        ]

    def preflight_problems(self, planned: PlannedService, results: Results) -> Iterator[PlanProblem]:
        if said := _refusal(results(planned, FLAGS)):
            said = f"{self.args[-1]} lacks its value" if said.endswith(f"invalid argument: {FLAGS.name}") else said
            fix = f"Correct args, with a flag and its value as two words. See: {planned.stack}/bin/llama-server --help"
            yield PlanProblem("service.config", f"llama-server refuses its settings: {said}", fix)
        elif said := _refusal(results(planned, VOCABULARY)):
            fix = "Serve another file, or take a stack with a newer llama.cpp. No service was touched."
            yield PlanProblem("model.loadable", f"llama.cpp {_build(planned)} cannot load {self.model}: {said}", fix)

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        yield from super().obstacles(planned, gpus, lock)
        model, embeds = self.size(planned).gguf, self.task_of(planned) == EMBED
        if model and model.pooling == "rank":
            yield Obstacle("it is a reranker", "Serve a model that generates or embeds.")
        elif model and embeds and not (model.pooling or self._values("--pooling")):
            yield Obstacle("its file does not say how to pool its vectors", 'Add "args": ["--pooling", "mean"].')
        elif model and not embeds and not model.causal:
            yield Obstacle("it is an encoder, and cannot generate", "Remove task.")

    def _cache(self, model: Gguf, layer: Layer, sizes: Sizes) -> float:
        streams = 1 if sizes.unified else sizes.slots
        cells = _padded(_padded(sizes.tokens) // streams)
        if layer.windowed and not self._values("--swa-full"):
            cells = _padded(min(cells, model.window * sizes.slots // streams + sizes.batch))
        key, value = (CACHE_BYTES.get(self._value(f"-ct{one} --cache-type-{one}"), 2) for one in "kv")
        cached = cells * streams * (layer.keys * key + layer.values * value) * model.causal
        return cached + layer.state * STATE_BYTES * sizes.slots

    def _layers(self, planned: PlannedService, model: Gguf, gpus: list[Gpu]) -> Iterator[Offloaded]:
        """The last layers and the output go to the GPUs, whole and as they are stored. The input stays in RAM."""
        sizes, layers = self._sizes(planned, gpus), list(enumerate([*model.layers, Layer(model.output)]))
        if _build(planned) < FITS and sizes.gpu_layers < len(layers):
            layers.pop()
        layers, bounds = layers[max(0, len(layers) - sizes.gpu_layers) :], list(accumulate(self._shares(gpus)))
        experts_in_ram = self._number(CPU_EXPERTS, ALL_LAYERS * bool(self._values("-cmoe --cpu-moe")))
        for place, (index, layer) in enumerate(layers):
            cache = 0 if self._values("-nkvo --no-kv-offload") else self._cache(model, layer, sizes)
            gpu = bisect_right(bounds, place / len(layers) * bounds[-1])
            weights = layer.weights - layer.experts * (index < experts_in_ram)
            yield Offloaded(gpu, weights, cache, is_output=index == len(model.layers))

    def ram_need(self, planned: PlannedService) -> int:
        model, sizes = self.size(planned).gguf, self._sizes(planned, planned.gpus)
        if model is None:
            return 0
        on_gpus = self._layers(planned, model, planned.gpus) if planned.gpus else ()
        whole = model.stored + sum(self._cache(model, layer, sizes) for layer in model.layers)
        return max(0, int(whole - sum(layer.weights + layer.cache for layer in on_gpus)))

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        size, sizes = self.size(planned), self._sizes(planned, gpus)
        if size.gguf is None or not gpus or self._values(MOVES_WEIGHTS):
            return Need.of_unknown_size(len(gpus), size.error or "args has --override-tensor")
        model = size.gguf
        weights, cache, spare = [0] * len(gpus), [0.0] * len(gpus), [HEADROOM_MIB] * len(gpus)
        for layer in self._layers(planned, model, gpus):
            weights[layer.gpu] += layer.weights
            cache[layer.gpu] += layer.cache
            if layer.is_output and model.causal:  # the logits of a batch, in float32
                spare[layer.gpu] += mib(sizes.batch * model.vocabulary * 4)
        needs = [mib(weights[gpu] + cache[gpu]) + spare[gpu] for gpu in range(len(gpus))]
        most = needs.index(max(needs))
        parts = f"weights {gib(mib(weights[most]))}, KV cache {gib(mib(cache[most]))} for {sizes.tokens} tokens"
        advice = (
            "Take a smaller quantization, more GPUs or fewer cache_tokens, or keep layers in RAM with --gpu-layers."
        )
        more = "args names further weights" if self._values(ADDS_WEIGHTS) else None
        beside = needs[most] - mib(weights[most])
        return Need(needs, True, beside, f"{parts}, headroom {gib(spare[most])}", advice, more)

    def memory_settings(self, planned: PlannedService) -> object:
        return [self.model_refs()[0].label, self.task, self.cache_tokens, self.args]
