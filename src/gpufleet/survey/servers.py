"""Telling model servers among a host's listeners, by their commands. None is called."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpufleet.agent.core.layout import SERVICE_VARIABLE
from gpufleet.diagnosis.quoting import mask
from gpufleet.settings import is_loopback
from gpufleet.snapshot.host import Listener, Snapshot

# By a word of the command: a program's, a script's or a module's name.
PROGRAMS = {
    "vLLM": r"vllm(\.entrypoints\..*)?|start_vllm\.py",
    "llama.cpp": r"llama-server|llama_cpp\.server",
    "FastChat": r"fastchat\.serve\..*|start_fastchat\.py",
    "TorchServe": r"org\.pytorch\.serve\.ModelServer|ManagedModelServer(\.java)?",
    "DeepSpeed-MII": r"mii\.(launch|entrypoints)\..*|start_mii\.py",
    "SGLang": r"sglang(\.launch_server)?",
    "TGI": r"text-generation-(launcher|router)|text-embeddings-router",
    "Ollama": r"ollama",
    "Triton": r"tritonserver",
    "TensorRT-LLM": r"trtllm-serve",
    "LMDeploy": r"lmdeploy",
}
MODEL_FLAGS = ("--model", "--model-path", "--model-id", "--model-repository", "--hf-repo")
# Before the model, as in `vllm serve MODEL`.
MODEL_WORDS = {"vLLM": "serve", "llama.cpp": "-m"}


@dataclass(frozen=True)
class Server:
    engine: str
    model: str | None
    address: str
    port: int
    pid: int
    uid: int
    gpus: list[int]


def _engine(words: list[str]) -> str | None:
    """A file that it serves or edits may have such a name too, so the program's own arguments do not count."""
    is_launcher = re.fullmatch(r"python[\d.]*|java", words[0].rpartition("/")[2])
    names = [word.rpartition("/")[2] for word in (words if is_launcher else words[:1])]
    ours = names if names[0] == "java" else [name for name in names if not name.startswith("-")][:2]
    return next((engine for engine, pattern in PROGRAMS.items() for name in ours if re.fullmatch(pattern, name)), None)


def _model(engine: str | None, words: list[str]) -> str | None:
    """No other argument is shown, since any may be a secret."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag in (*MODEL_FLAGS, MODEL_WORDS.get(engine or "")) if engine else ():
        if flag in words[:-1] and not (value := words[words.index(flag) + 1]).startswith("-"):
            return mask(value)[:200]
    return None


def _gpus(listener: Listener, snapshot: Snapshot) -> list[int]:
    return [
        gpu.index for gpu in snapshot.driver.gpus if any(listener.pid in one.lineage for one in gpu.processes or [])
    ]


def servers_of(snapshot: Snapshot) -> Iterator[Server]:
    """Known engines, gpufleet's services, and whatever else listens and holds a GPU. One for each process."""
    held = {one.pid: one.name for gpu in snapshot.driver.gpus for one in gpu.processes or []}
    seen: set[int | str] = set()
    # Of a process's ports, that for clients is the open one, or the first from 8000: TorchServe's gRPC has 7070.
    for one in sorted(snapshot.listeners, key=lambda one: (is_loopback(one.address), one.port < 8000, one.port)):
        service = (one.env or {}).get(SERVICE_VARIABLE, "").rpartition("/")[2]
        if not one.pid or not one.command or {one.pid, service} & seen:
            continue
        engine = _engine(one.command)
        if name := engine or (service and f"gpufleet's {service}") or held.get(one.pid):
            seen |= {one.pid, service or one.pid}
            yield Server(
                name, _model(engine, one.command), one.address, one.port, one.pid, one.uid, _gpus(one, snapshot)
            )
