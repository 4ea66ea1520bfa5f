"""How much of a GPU vLLM needs, and how much it is let take."""

import bisect
import math
from dataclasses import dataclass, replace

from gpufleet.services.memory import CACHE_TOKENS, TRIAL_MIB, Need, Storage, cached, gib, language_model, mib
from gpufleet.services.vllm_flags import Given
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import ModelSize

# The CUDA context and NCCL's buffers, which vLLM has before it counts its share.
CONTEXT_MIB = 1024
# Within its share: the activations of a full batch, and as much again for CUDA graphs.
WORKING_MIB = 1024
# vLLM's own, before it took whole cards.
MOST_SHARE = 0.92
BF16 = (8, 0)
# vLLM runs these in float32 where it has no bfloat16.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2", "shieldgemma2")
# vLLM quantizes plain weights to 8 bits by itself.
_AT_LOAD = ("fp8", "mxfp8", "int8", "experts_int8")
# The cache is paged, keeps one block empty, and pads a hybrid's layers to one size.
_PAGING = 1.125


@dataclass(frozen=True)
class Footprint:
    """A model, as vLLM keeps it on each of its ranks."""

    size: ModelSize
    given: Given
    gpus: list[Gpu]
    ranks: int
    cache_tokens: int | None
    stages: int = 1
    """How many hosts share its layers."""

    @property
    def tokens(self) -> int:
        """vLLM does not start unless its cache holds one text of --max-model-len."""
        asked = max(self.given.context or 0, self.cache_tokens or 0)
        return asked or min(self.size.context or CACHE_TOKENS, CACHE_TOKENS)

    @property
    def storage(self) -> Storage:
        size, given = self.size, self.given
        lacks_bf16 = any(gpu.capability < BF16 for gpu in self.gpus)
        width = 4 if given.is_float32 or (lacks_bf16 and size.family in NO_FLOAT16) else 2
        weight_bytes = 1 if (given.quantization or "").startswith(_AT_LOAD) and size.quantization is None else width
        cache_bytes = width if given.cache_dtype in (None, "auto") else 2 if "16" in (given.cache_dtype or "") else 1
        if size.latent_values:  # every rank has all the latents
            return Storage(weight_bytes, cache_bytes, size.latent_values * self.ranks)
        copies = math.ceil(self.ranks / size.kv_heads) if size.kv_heads else 1  # a rank has at least one whole head
        return Storage(weight_bytes, cache_bytes, size.cached_values * copies, size.windowed_values * copies)

    def cache_mib(self, tokens: int) -> int:
        return mib(cached(self.size, self.storage, tokens) * self.storage.cache_bytes / (self.ranks * self.stages))

    @property
    def _working_mib(self) -> int:
        return WORKING_MIB * (1 if self.given.eager else 2)

    def least(self) -> Need:
        """What it cannot start without."""
        advice = "Give it more or emptier GPUs, a quantized model, or a lower --max-model-len or cache_tokens."
        need = language_model(
            self.size,
            self.storage,
            len(self.gpus),
            split=self.ranks * self.stages,
            tokens=self.tokens,
            advice=advice,
            headroom=CONTEXT_MIB + self._working_mib,
        )
        if not need.has_weights:
            return need
        more, parts = 0, need.parts
        if self.given.cache_bytes:
            more = max(0, mib(self.given.cache_bytes) - self.cache_mib(self.tokens))
            parts += f", {gib(more)} more for --kv-cache-memory-bytes" * (more > 0)
        away = min(int((self.given.offloaded_gib or 0) * 1024), need.mib[0] - need.beside_weights if need.mib else 0)
        parts += f", less {gib(away)} on the CPU" * (away > 0)
        amounts = [one + more - away for one in need.mib]
        return replace(need, mib=amounts, beside_weights=need.beside_weights + more, parts=parts)

    def need(self) -> Need:
        """A share that `args` name is taken whole, whatever the model needs."""
        share = self.given.share
        if share is None:
            return self.least()
        amounts = [min(gpu.capacity_mib, int(share * gpu.capacity_mib) + CONTEXT_MIB) for gpu in self.gpus]
        parts = f"--gpu-memory-utilization {share:g} and the CUDA context"
        return Need(amounts, True, 0, parts, "Lower that share, or give it emptier GPUs.")

    @property
    def capacity_mib(self) -> int:
        return min(gpu.capacity_mib for gpu in self.gpus)

    def bound(self, room_mib: int, shared: bool) -> int:
        """The MiB of each GPU that are its share. Alone on a GPU, it leaves --deep room to try that, if it can."""
        if self.given.share is not None:
            return int(self.given.share * self.capacity_mib)
        need = self.least()
        least = need.mib[0] - CONTEXT_MIB if need.has_weights else 0
        wanted = least if shared else min(int(MOST_SHARE * self.capacity_mib), room_mib - CONTEXT_MIB - TRIAL_MIB)
        return max(1, min(max(least, wanted), room_mib - CONTEXT_MIB))

    @property
    def paged_cache_bytes(self) -> int:
        """A cache that holds `tokens`. 0 for a model with a recurrent state, which vLLM needs for each request."""
        return 0 if self.size.state_values else math.ceil(self.cache_mib(self.tokens) * _PAGING) << 20

    def context_within(self, bound_mib: int) -> int | None:
        """About how long a text it holds, if that is less than the model's whole context."""
        need, whole = self.least(), self.size.context
        if self.given.context or not need.has_weights:
            return None
        room = bound_mib + CONTEXT_MIB - need.mib[0] + self.cache_mib(self.tokens)
        room = mib(self.given.cache_bytes) if self.given.cache_bytes else room
        if self.cache_mib(whole) <= room:
            return None
        return max(0, bisect.bisect_right(range(whole), room, key=self.cache_mib) - 1)
