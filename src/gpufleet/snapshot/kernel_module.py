"""NVIDIA's kernel module on a host whose NVML shows no GPU."""

from gpufleet.snapshot.reading import Reading


class KernelModule(Reading):
    kernel: str = ""
    """The running one. Empty where the module was not looked for."""
    installed: bool = False
    """For the running kernel."""
    version: str = ""
    other_kernels: list[str] = []
    """Those that have it, where the running one has not."""
    secure_boot: bool = False
    complaint: str | None = None
    """What the kernel log says against it. None where the log was not read."""
