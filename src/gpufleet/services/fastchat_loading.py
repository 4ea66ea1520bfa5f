"""How FastChat 0.2.36 loads a model through transformers, and how the two keep it."""

import argparse
from collections.abc import Iterator, Mapping

from gpufleet.services.memory import Storage
from gpufleet.services.obstacles import CAUSAL, Obstacle
from gpufleet.services.quantization import PLAIN, lacking, why_unpacked
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

# Before it, the cache that a model makes for itself keeps every token, whatever the model's window.
WINDOWS_FROM = "4.56"
# FastChat calls the model and not generate(), and hands back the past_key_values that it got. These give it none,
# in 4.44 and 4.57 alike.
WITHOUT_CACHE = (
    *("bamba", "falcon_h1", "granitemoehybrid", "jamba", "zamba"),
    *("falcon_mamba", "mamba", "mamba2", "recurrent_gemma", "rwkv", "xlstm"),
)
WITHOUT_CACHE_UP_TO_4_44 = ("gemma2", "nemotron")


def storage(size: ModelSize, lock: Lockfile | None, gpus: list[Gpu], weight_bytes: int, cache_bytes: int) -> Storage:
    """Of an environment that is not gpufleet's, the most is assumed for the cache, and the least for the weights."""
    release, unpacks = lock.transformers if lock else None, bool(why_unpacked(size, lock, gpus))
    if size.latent_values and release and release.caches_latents and CAUSAL not in size.own_classes:
        return Storage(weight_bytes, cache_bytes, size.latent_values, unpacks=unpacks)
    copies = size.heads // size.kv_heads if size.repeats_heads and size.kv_heads else 1
    windowed = size.windowed_values if release and release.is_from(WINDOWS_FROM) else 0
    return Storage(weight_bytes, cache_bytes, size.cached_values * copies, windowed * copies, unpacks)


def needs_bfloat16(size: ModelSize, lock: Lockfile | None, gpus: list[Gpu]) -> bool:
    """MXFP4 unpacks to that whatever the other weights are in, and every request then fails on the mix."""
    return size.quantization == "mxfp4" and bool(why_unpacked(size, lock, gpus))


def of_loader(given: argparse.Namespace, lock: Lockfile) -> Iterator[Obstacle]:
    """For the loaders that `args` choose. Those of GPTQ and AWQ come from no package, so nothing is known of them."""
    for flag, chosen, package in (
        ("--enable-exllama", given.enable_exllama, "exllamav2"),
        ("--enable-xft", given.enable_xft, "xfastertransformer"),
        ("--cpu-offloading", given.cpu_offloading and given.load_8bit, "bitsandbytes"),
    ):
        if chosen and lacking(lock, (package,)):
            fix = f"Take it out of args, or make a stack that has it. {lock_line(lock, [package])}"
            yield Obstacle(f"{flag} needs {package}, and {lock.name} lacks that", fix)


def of_environment(env: Mapping[str, str], lock: Lockfile) -> Iterator[Obstacle]:
    if env.get("FASTCHAT_USE_MODELSCOPE", "").lower() == "true" and lacking(lock, ("modelscope",)):
        yield Obstacle(
            f"FASTCHAT_USE_MODELSCOPE needs a package that {lock.name} lacks, and services do not download",
            'Take it out of env, and set "model_source": "modelscope".',
        )


def _cannot_move(method: str, lock: Lockfile) -> bool:
    """Whether the model's to() raises."""
    release = lock.transformers
    if release is None or release.is_from("5"):
        return False
    return method == "bitsandbytes_8bit" or (method in ("bitsandbytes_4bit", "hqq") and not release.is_from("4.45"))


def of_weights(
    size: ModelSize, lock: Lockfile, gpus: list[Gpu], dtype: str | None, compresses: bool
) -> Iterator[Obstacle]:
    method = size.quantization
    if not method:
        return
    if compresses:
        yield Obstacle(f"--load-8bit reads plain weights, and these are in {method}", "Take it out of args.")
    elif dtype not in (None, "bfloat16") and needs_bfloat16(size, lock, gpus):
        yield Obstacle(f"MXFP4 unpacks to bfloat16, which does not run beside {dtype}", "Take --dtype out of args.")
    elif len(gpus) == 1 and _cannot_move(method, lock):
        message = f"FastChat moves a model onto a single GPU, which {lock.transformers} refuses for {method}"
        yield Obstacle(message, f'{PLAIN}, if need be with "args": ["--load-8bit"], or give it two GPUs.')
    elif len(gpus) == 1 and method == "higgs":
        yield Obstacle("higgs needs a device_map, which FastChat gives only for several GPUs", "Give it two GPUs.")


def of_generating(size: ModelSize, lock: Lockfile) -> Iterator[Obstacle]:
    release = lock.transformers
    if not release or release.is_from("5") or CAUSAL in size.own_classes:
        return
    if size.family in (*WITHOUT_CACHE, *(() if release.is_from("4.45") else WITHOUT_CACHE_UP_TO_4_44)):
        yield Obstacle(
            f"under {release}, {size.family} models load but hand FastChat no cache, so expect errors or garbage",
            "Serve it with a TorchServe handler that calls generate().",
            refuses=False,
        )
