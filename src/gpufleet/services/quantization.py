"""What transformers needs to load quantized weights, as the validate_environment of its quantizers has it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from gpufleet.services.obstacles import Obstacle, uncatalogued
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.cuda import dotted
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

ANY_GPU = (1, 0)
PLAIN = "Serve the model that it was made from"


@dataclass(frozen=True)
class Method:
    packages: tuple[str, ...] = ()
    """Each is a requirement, or a choice of them with | between."""
    capability: tuple[int, int] | None = None
    """The least that it runs on. With None it runs on a CPU too."""
    unpacks_instead: bool = False
    """Where it lacks either, transformers unpacks the weights to bfloat16 and goes on."""


# Of 4.57. `_method` has what differs in other releases.
METHODS = {
    "aqlm": Method(("aqlm",)),
    "auto-round": Method(("auto-round>=0.5",)),
    "awq": Method(("autoawq",)),
    "bitsandbytes_4bit": Method(("bitsandbytes>=0.43.2",)),
    "bitsandbytes_8bit": Method(("bitsandbytes",)),
    "compressed-tensors": Method(("compressed-tensors",)),
    "eetq": Method(("eetq",), ANY_GPU),
    "fbgemm_fp8": Method(("torch>=2.1", "fbgemm-gpu-genai|fbgemm-gpu"), (9, 0)),
    "fp8": Method(("triton",), (8, 9)),
    "fp_quant": Method(("fp-quant>=0.2",), ANY_GPU),
    "gptq": Method(("optimum", "gptqmodel>=1.4.3|auto-gptq>=0.4.2")),
    "higgs": Method(("flute-kernel>=0.4.1", "fast-hadamard-transform"), ANY_GPU),
    "hqq": Method(("hqq>=0.2.1",)),
    "mxfp4": Method(("kernels", "triton>=3.4"), (7, 5), unpacks_instead=True),
    "quanto": Method(("optimum-quanto|quanto",)),
    "quark": Method(("amd-quark",)),
    "spqr": Method(("spqr-quant",), ANY_GPU),
    "torchao": Method(("torchao",)),
    "vptq": Method(("vptq>=0.0.4",)),
}
UP_TO_4_44 = {
    "awq": Method(("autoawq",), ANY_GPU),
    "bitsandbytes_4bit": Method(("bitsandbytes>=0.39",), ANY_GPU),
    "bitsandbytes_8bit": Method(("bitsandbytes>=0.37.2",), ANY_GPU),
    "gptq": Method(("optimum", "auto-gptq>=0.4.2")),
    "hqq": Method(("hqq",), ANY_GPU),
    "quanto": Method(("quanto",)),
}
FROM_5 = {
    "awq": Method(("gptqmodel|autoawq",)),
    "fp8": replace(METHODS["fp8"], unpacks_instead=True),
    "mxfp8": replace(METHODS["fp8"], unpacks_instead=True),
}


def _method(size: ModelSize, lock: Lockfile) -> Method:
    release = lock.transformers
    other = (
        FROM_5 if release and release.is_from("5") else UP_TO_4_44 if release and not release.is_from("4.45") else {}
    )
    return (METHODS | other).get(size.quantization or "", Method())


def lacking(lock: Lockfile, packages: tuple[str, ...]) -> list[str]:
    def is_met(requirement: Requirement) -> bool:
        version = lock.version_of(requirement.name)
        return version is not None and requirement.specifier.contains(version, prereleases=True)

    choices = [entry.split("|") for entry in packages]
    return [choice[0] for choice in choices if not any(is_met(Requirement(one)) for one in choice)]


def _unfit_hardware(method: Method, gpus: list[Gpu]) -> str | None:
    if method.capability is None:
        return None
    wanted = "a GPU" if method.capability == ANY_GPU else f"compute capability {dotted(method.capability)} or newer"
    if not gpus:
        return f"{wanted}, and the service runs on the CPU"
    old = next((gpu for gpu in gpus if gpu.capability < method.capability), None)
    return f"{wanted}, which {old.label} lacks" if old else None


def why_unpacked(size: ModelSize, lock: Lockfile | None, gpus: list[Gpu]) -> str | None:
    """None if the weights stay as they are stored."""
    if size.quantization == "compressed-tensors":
        return "compressed-tensors unpacks each layer when it is first used."
    method = _method(size, lock) if lock else Method()
    if not lock or not method.unpacks_instead:
        return None
    if hardware := _unfit_hardware(method, gpus):
        return f"To stay packed, {size.quantization} needs {hardware}."
    absent = lacking(lock, method.packages)
    return (
        f"To stay packed, {size.quantization} needs {' and '.join(absent)}, which {lock.name} lacks."
        if absent
        else None
    )


def _unnamed(size: ModelSize) -> Iterator[Obstacle]:
    if size.quantization == "":
        message = "its quantization_config names no quant_method, so it is for another engine, such as MLX"
        yield Obstacle(message, f"{PLAIN}.")
    elif size.has_fp8:
        message = "it has FP8 weights and no quantization_config, so transformers would not apply their scales"
        yield Obstacle(message, f"{PLAIN}.", refuses=not size.own_classes)


def obstacles(size: ModelSize, lock: Lockfile, gpus: list[Gpu]) -> Iterator[Obstacle]:
    name, transformers = size.quantization, lock.transformers
    if not transformers:
        return
    if not name:
        yield from _unnamed(size)
        return
    method, known = _method(size, lock), transformers.has_quantizer(name)
    hardware, absent = _unfit_hardware(method, gpus), lacking(lock, method.packages)
    if hardware and not method.unpacks_instead:  # first, since no other stack fixes it
        label = f"FP8 ({name})" if "fp8" in name else name
        yield Obstacle(f"its weights are in {label}, which needs {hardware}", f"{PLAIN}, or give it such a GPU.")
    elif known is False:
        message = f"{transformers} of {lock.name} does not know its quantization, {name}"
        # A model's own code may register a quantizer.
        yield Obstacle(message, f"{PLAIN}.", refuses=name in METHODS or not size.own_classes)
    elif absent and not method.unpacks_instead:
        message = f"its weights are in {name}, which needs {' and '.join(absent)}, and {lock.name} lacks that"
        yield Obstacle(message, f"{PLAIN}, or make a stack that has it. {lock_line(lock, absent)}")
    elif known is None:
        yield uncatalogued(lock, f"the quantization {name}")
    elif name == "mxfp4" and not why_unpacked(size, lock, gpus):
        yield Obstacle(
            "MXFP4 takes its kernels from kernels-community/triton_kernels on the hub, and services do not download",
            'Put them in the hub cache of the services\' user, or give it "env": {"HF_HUB_OFFLINE": "0"}.',
            refuses=False,
        )
