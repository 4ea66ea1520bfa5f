"""What decides how a host's driver is installed."""

from typing import Literal

from gpufleet.snapshot.hardware import Program
from gpufleet.snapshot.reading import Reading, Stored


class DriverRecord(Stored):
    state: Literal["installing", "installed"]
    boot: str
    branch: int | None = None


class System(Reading):
    names: list[str]
    """The distribution's id, and those that it is like."""
    version: str
    kernel: str
    devices: list[int]
    """The PCI device ids of its GPUs."""
    displays: list[int] = []
    """Those of them that can drive a screen."""
    unenrolled_key: str | None = None
    """Under Secure Boot, the certificate that the firmware must be told to trust."""
    users: list[Program] = []
    runfile: bool = False
    stale_source: bool = False
    """gpufleet's apt source clashes with another, or would with cuda-keyring's."""
    record: DriverRecord | None = None

    @property
    def distribution(self) -> str | None:
        """The distribution and its version, as NVIDIA's repositories name them."""
        major = self.version.partition(".")[0]
        if self.names[0] == "ubuntu":
            return f"ubuntu{self.version.replace('.', '')}"
        if self.names[0] == "debian" and major:
            return f"debian{major}"
        is_rhel = "rhel" in self.names or self.names[0] == "ol"
        return f"rhel{major}" if is_rhel and major in ("8", "9", "10") else None
