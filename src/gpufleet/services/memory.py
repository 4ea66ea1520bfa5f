"""How much GPU memory a model needs."""

import math
from dataclasses import dataclass

from gpufleet.snapshot.models import ModelSize

# For each process on a GPU: the CUDA context, the libraries' workspaces, activations and fragmentation.
HEADROOM_MIB = 1024
# A model's whole context can be so long that counting it would refuse most of what serves well.
CACHE_TOKENS = 4096
# What a trial of --deep needs free. On a fuller GPU it could take what the service there is about to need.
TRIAL_MIB = 2048
# Recurrent states are kept in float32, whatever the weights are in.
STATE_BYTES = 4


@dataclass(frozen=True)
class Need:
    mib: list[int]
    """On each GPU."""
    has_weights: bool = False
    beside_weights: int = 0
    parts: str = ""
    advice: str = ""
    unknown: str | None = None
    """Why it is only a lower bound."""

    @classmethod
    def of_unknown_size(cls, gpus: int, reason: str) -> "Need":
        return cls([0] * gpus, unknown=reason)


def mib(count: float) -> int:
    return math.ceil(count / 2**20)


def gib(in_mib: int) -> str:
    return f"{in_mib / 1024:.1f} GiB"


@dataclass(frozen=True)
class Storage:
    """How an engine keeps a model."""

    weight_bytes: float
    cache_bytes: int
    cached_values: int
    """For one token."""
    windowed_values: int = 0
    """Those of them that it drops once they have left the model's window."""
    unpacks: bool = False
    """It turns quantized weights into 16 bits."""


def cached(size: ModelSize, storage: Storage, tokens: int) -> int:
    """The numbers in the KV cache of a text."""
    return storage.cached_values * tokens - storage.windowed_values * max(0, tokens - size.window)


def language_model(
    size: ModelSize,
    storage: Storage,
    gpus: int,
    *,
    split: int,
    tokens: int | None,
    advice: str,
    headroom: int = HEADROOM_MIB,
) -> Need:
    """Each copy of the model is spread evenly over `split` of the GPUs."""
    if size.error or not size.stored:
        return Need.of_unknown_size(gpus, size.error or "its weights are empty")
    tokens = tokens or min(size.context or CACHE_TOKENS, CACHE_TOKENS)
    packed = max(size.packed, 2 * size.packed_parameters * storage.unpacks)
    weights = mib((size.parameters * storage.weight_bytes + packed) / split)
    cache = mib(cached(size, storage, tokens) * storage.cache_bytes / split)
    state = mib(size.state_values * STATE_BYTES / split)
    parts = [f"weights {gib(weights)}" + f" once {size.quantization} is unpacked to 16 bits" * storage.unpacks]
    if cache:
        parts.append(f"KV cache {gib(cache)} for {tokens} tokens")
    else:
        parts.append("no KV cache" if state else "no KV cache, since its config has no known shape")
    parts += [f"recurrent state {gib(state)}"] * bool(state) + [f"headroom {gib(headroom)}"]
    beside = cache + state + headroom
    return Need([weights + beside] * gpus, True, beside, ", ".join(parts), advice)
