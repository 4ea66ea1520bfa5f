"""What keeps vLLM from loading a model, as far as the plan can tell. On the host, vLLM's own config tells the rest."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.services.obstacles import Obstacle
from gpufleet.services.quantization import PLAIN
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.cuda import dotted
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

# get_min_capability of its quantization configs, where both releases agree.
LEAST_CAPABILITY = {
    **dict.fromkeys(("awq", "fp8", "modelopt", "torchao"), (7, 5)),
    **dict.fromkeys(("fbgemm_fp8", "mxfp4"), (8, 0)),
}
# transformers loads these, and neither release does.
UNKNOWN = ("aqlm", "eetq", "higgs", "hqq", "quanto", "spqr", "vptq")
# The first of our releases that has no bitsandbytes.
WITHOUT_BITSANDBYTES = Version("0.35")


def release_of(lock: Lockfile) -> Version:
    return Version(lock.version_of("vllm") or "0")


def unsplittable(size: ModelSize, ranks: int) -> str | None:
    """KV heads are copied where there are fewer than ranks, and latents always."""
    if size.heads % ranks:
        return f"the model's {size.heads} attention heads cannot be split over {ranks} GPUs"
    if size.kv_heads and not size.latent_values and max(size.kv_heads, ranks) % min(size.kv_heads, ranks):
        return f"the model's {size.kv_heads} KV heads cannot be split over {ranks} GPUs"
    return None


def of_quantization(size: ModelSize, lock: Lockfile, gpus: list[Gpu]) -> Iterator[Obstacle]:
    name, release = size.quantization or "", release_of(lock)
    least, is_bitsandbytes = LEAST_CAPABILITY.get(name, (0, 0)), name.startswith("bitsandbytes")
    if old := next((gpu for gpu in gpus if gpu.capability < least), None):
        message = f"vLLM runs {name} weights on compute capability {dotted(least)} or newer, which {old.label} lacks"
        yield Obstacle(message, f"{PLAIN}, or give it such a GPU.")
    elif name in UNKNOWN or (is_bitsandbytes and release >= WITHOUT_BITSANDBYTES):
        message = f"vLLM {release} of {lock.name} does not know its quantization, {name}"
        yield Obstacle(message, f"{PLAIN}, or one in AWQ, GPTQ or FP8.")
    elif is_bitsandbytes and not lock.version_of("bitsandbytes"):
        message = f"its weights are in {name}, which needs bitsandbytes, and {lock.name} lacks that"
        yield Obstacle(message, f"{PLAIN}, or make a stack that has it. {lock_line(lock, ['bitsandbytes'])}")


def of_architecture(size: ModelSize, lock: Lockfile) -> Iterator[Obstacle]:
    """vLLM has configs of its own for some that transformers lacks, so this refuses none."""
    if size.family and lock.transformers and lock.transformers.knows(size.family, "AutoConfig") is False:
        message = f"{lock.transformers} of {lock.name} does not know the architecture {size.family}, and vLLM may not"
        yield Obstacle(message, "A deploy asks vLLM before it stops anything.", refuses=False)
