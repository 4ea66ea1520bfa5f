"""The `args` of a vLLM service: the flags that they may not have, and those that the plan must know of."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpufleet.settings import Invalid

# Each with the key to use instead.
RESERVED = {
    "--model": "model",
    "--revision": "revision",
    "--served-model-name": "model_names",
    "--runner": "task",
    "--host": "listen",
    "--port": "port",
    "--uds": "port",
    "--api-key": "api_key",
    "--device-ids": "gpus",
    **dict.fromkeys(("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"), "gpu_count"),
    **dict.fromkeys(("--prefill-context-parallel-size", "-pcp"), "gpu_count"),
    **dict.fromkeys(("--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--master-port"), "span_hosts"),
    "--headless": "span_hosts",
    "--distributed-executor-backend": "",
    **dict.fromkeys(("--data-parallel-size", "-dp"), "a service for each replica"),
    **{f"--data-parallel-{end}": "" for end in ("rank", "start-rank", "size-local", "address", "rpc-port", "backend")},
    **{f"--data-parallel-{mode}-lb": "" for mode in ("hybrid", "external", "multi-port-external")},
    **{f"-dp{letter}": "" for letter in "nrlapbhem"},
    # gRPC would pass by the key, and gpufleet and the gateway call a replica over plain HTTP.
    **dict.fromkeys(("--grpc", "--grpc-port"), ""),
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile"), "a gateway's tls"),
    # A drain reads the gauges that this turns off.
    "--disable-log-stats": "",
    # The plan cannot read a file of the host.
    "--config": "args for what the file holds",
}
RESERVED_VARIABLES = {"VLLM_API_KEY": "Use api_key.", "VLLM_USE_RUST_FRONTEND": "Remove it."}
_SHARE = ("--gpu-memory-utilization", "--device-memory-utilization")
_FLOAT32 = ("float32", "float")


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag as vLLM reads its name, with the word that would be its value."""
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if re.match("--?[A-Za-z]", word):
            name, has_value, value = word.partition("=")
            yield name.partition(".")[0].replace("_", "-"), value if has_value else following


def means(word: str, flag: str) -> bool:
    """argparse takes any unambiguous beginning of a flag, and -n2 for -n 2."""
    return any(flag.startswith(name) or flag == name[:2] for name, _ in _flags([word]))


def value_of(args: Sequence[str], *flags: str) -> str | None:
    """The last one counts."""
    values = [value for name, value in _flags(args) if any(flag.startswith(name) for flag in flags)]
    return values[-1] if values else None


def _count(args: Sequence[str], flag: str) -> int | None:
    """vLLM reads 8k as 8000, and 8K as 8192."""
    text = value_of(args, flag)
    if text is None or (flag == "--max-model-len" and text.lower() in ("auto", "-1")):
        return None
    found = re.fullmatch(r"(\d{1,15})|(\d{1,9})([KMGT])|(\d{1,9}(?:\.\d+)?)([kmgt])", text.strip())
    if found and float(number := found[1] or found[2] or found[4]):
        power = "_kmgt".index((found[3] or found[5] or "_").lower())
        return int(float(number) * (1024 if found[3] else 1000) ** power)
    raise Invalid(f"{flag} cannot be {text!r}", "Give a count above 0, such as 8192 or 8K.", key="args")


def _number(args: Sequence[str], flags: Sequence[str], least: float, most: float) -> float | None:
    text = value_of(args, *flags)
    try:
        if text is None or least <= float(text) <= most:
            return None if text is None else float(text)
    except ValueError:
        pass
    raise Invalid(f"{flags[0]} cannot be {text!r}", f"Give a number from {least} to {most}.", key="args")


@dataclass(frozen=True)
class Given:
    """What `args` say of memory. None is for a flag that they lack."""

    context: int | None
    share: float | None
    cache_bytes: int | None
    offloaded_gib: float | None
    dtype: str | None
    cache_dtype: str | None
    quantization: str | None
    eager: bool

    @classmethod
    def of(cls, args: Sequence[str]) -> "Given":
        return cls(
            context=_count(args, "--max-model-len"),
            share=_number(args, _SHARE, 0.001, 1),
            cache_bytes=_count(args, "--kv-cache-memory-bytes"),
            offloaded_gib=_number(args, ["--cpu-offload-gb"], 0, 100_000),
            dtype=value_of(args, "--dtype"),
            cache_dtype=value_of(args, "--kv-cache-dtype"),
            quantization=value_of(args, "--quantization", "-q"),
            eager=value_of(args, "--enforce-eager") is not None,
        )

    @property
    def is_float32(self) -> bool:
        return self.dtype in _FLOAT32
