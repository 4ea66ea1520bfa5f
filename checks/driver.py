"""The NVIDIA driver."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.stacks import cuda
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown
from gpufleet.validation.registry import PLAN


@check("driver.version", reads=["driver", "environment"])
def driver_suits_torch(host: Host) -> Iterator[Finding]:
    """The driver is new enough for torch's CUDA."""
    driver, torch, stack = host.snapshot.driver, host.snapshot.runtime.torch, host.plan.stack
    needed = stack.lock.cuda if stack else torch.cuda if torch else None
    if not host.plan.on_gpus and (cause := host.fault(host.name, PLAN)):
        yield blocked(cause)
    elif not host.plan.on_gpus and needed and not stack and host.settings.device == "cuda":
        yield unknown(driver.error or "the driver lists no working card", fix='If it has no GPU, set "device": "cpu".')
    elif not host.plan.on_gpus:
        yield skip("it uses no GPU")
    elif needed is None:
        yield skip("no CUDA build of torch is known on this host")
    elif Version(driver.version) < Version(least := cuda.least_driver(needed)):
        fix = f"Upgrade the driver to {least} or newer, or install a torch of an older CUDA."
        cause = host.fault(host.name, PLAN) if stack else None
        yield (
            blocked(cause)
            if cause
            else fail(f"CUDA {needed} needs driver {least}, and the host has {driver.version}", fix)
        )
    else:
        yield ok(f"driver {driver.version} runs CUDA {needed}")
