"""The program that a service runs."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpufleet.snapshot.hardware import Gpu


@dataclass(frozen=True)
class Reload:
    """Files that a running service reads again when `command` runs, as its user and with $MAINPID set.

    The readiness probes follow at once. So the command must return only when the service uses the new files, and must
    fail if it rejects them. A bare signal does neither.
    """

    files: dict[str, str]
    command: tuple[str, ...]
    secrets: tuple[str, ...] = ()
    """Those of its secrets that it reads again too."""
    update: tuple[str, ...] = ()
    """A gateway's command for a new routing table. Its reload replaces its worker, so it stands in for a restart."""


@dataclass(frozen=True)
class Process:
    """systemd units and supervisord programs are two renderings of this."""

    command: list[str]
    env: dict[str, str]
    files: dict[str, str]
    by_index: bool = False
    """It takes no UUIDs, so its GPUs' indexes are looked up at each start. launchers/await_gpus.py says how."""
    reload: Reload | None = None


def gpu_variables(gpus: list[Gpu], by_index: bool = False) -> dict[str, str]:
    names = [str(gpu.index) if by_index else gpu.uuid for gpu in gpus]
    # CUDA numbers GPUs fastest first unless told otherwise; nvidia-smi numbers them by bus.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}


@cache
def launcher(name: str) -> str:
    return (Path(__file__).parents[1] / "launchers" / name).read_text(encoding="utf-8")
