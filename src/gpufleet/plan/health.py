"""What is wrong with a GPU. Placement and the checks both ask here."""

from collections.abc import Iterator
from typing import NamedTuple

from gpufleet.errors import PlanProblem
from gpufleet.fleet.thresholds import Thresholds
from gpufleet.snapshot.hardware import Gpu, Xid
from gpufleet.snapshot.host import Snapshot

IF_IT_RETURNS = "If it comes back, have the GPU replaced."
REBOOT = f"Stop what runs there, and reboot; power-cycle the host if that is not enough. {IF_IT_RETURNS}"
MEND_FABRIC = "fix its Fabric Manager"


class Fault(NamedTuple):
    message: str
    remedy: str
    """reset, reboot or replace."""


def within_reach(snapshot: Snapshot, fix: str, for_a_renter: str) -> str:
    """For a fix that takes the machine itself, which the renter of a container does not have."""
    return for_a_renter if snapshot.nvidia.in_container else fix


def ask_provider(to: str) -> str:
    return f"This cannot be fixed inside a container. Ask the machine's provider to {to}, or rent another."


def gpu_of(xid: Xid, snapshot: Snapshot) -> Gpu | None:
    """A lost GPU no longer tells its address. If there is just one, an address that no GPU has is its."""
    if xid.of_switch:
        return None
    gpus = snapshot.driver.gpus
    lost = [gpu for gpu in gpus if gpu.error and not gpu.pci]
    return next((gpu for gpu in gpus if xid.pci in gpu.pci.lower()), lost[0] if len(lost) == 1 else None)


def is_past(xid: Xid, snapshot: Snapshot) -> bool:
    """A reset leaves no line in the log. But a driver that tells what a GPU needs now has the last word."""
    if xid.of_switch:  # resetting the switches takes a restart of Fabric Manager
        manager = snapshot.nvidia.fabric_manager
        return bool(manager and manager.started and xid.time and manager.started > xid.time)
    gpu = gpu_of(xid, snapshot)
    return bool(gpu and not gpu.error and gpu.recovery == "none" and xid.meaning and not xid.needs_reboot)


def faults_of(gpu: Gpu, snapshot: Snapshot, thresholds: Thresholds) -> Iterator[Fault]:
    if gpu.error and not gpu.unmeasured:
        yield Fault(gpu.error, "reboot")
    if gpu.recovery in ("reset", "reboot"):
        yield Fault(f"the driver says that it needs a {gpu.recovery}", gpu.recovery)
    if gpu.ecc_errors and gpu.ecc_errors > thresholds.ecc_errors:
        yield Fault(f"{gpu.ecc_errors} uncorrected ECC errors", "reset")
    if gpu.remap and gpu.remap.failed:
        yield Fault("a memory row could not be remapped, so the GPU must be replaced", "replace")
    elif (gpu.remap and gpu.remap.pending) or gpu.retirement_pending:
        yield Fault("bad memory waits for a reset to be taken out of use", "reset")
    for xid in snapshot.xids:
        if xid.number in thresholds.fatal_xids and gpu_of(xid, snapshot) is gpu and not is_past(xid, snapshot):
            yield Fault(str(xid), remedy_for(xid, gpu))


def remedy_for(xid: Xid, gpu: Gpu | None) -> str:
    """A reset is advised only where `is_past` will see it."""
    return "reset" if gpu and gpu.recovery and xid.meaning and not xid.needs_reboot else "reboot"


def fix_for(faults: list[Fault], gpu: Gpu | None, snapshot: Snapshot) -> str:
    remedies = {fault.remedy for fault in faults}
    if "replace" in remedies:
        return within_reach(snapshot, "Have the GPU replaced.", ask_provider("replace the GPU"))
    if gpu is None or "reboot" in remedies:
        return within_reach(snapshot, REBOOT, ask_provider("reboot it"))
    reset = f"Stop what runs there, and reset the GPU: nvidia-smi -r -i {gpu.index}. {IF_IT_RETURNS}"
    return within_reach(snapshot, reset, ask_provider("reset the GPU"))


def _fabric_fault(gpu: Gpu, snapshot: Snapshot) -> str | None:
    manager = snapshot.nvidia.fabric_manager
    if gpu.fabric is None:  # before Hopper, a GPU does not tell
        is_missing = manager and not manager.running and not snapshot.nvidia.in_container
        return "Fabric Manager is not running" if is_missing and gpu.nvlinks else None
    if gpu.fabric.error:
        return f"registration with the NVLink fabric failed ({gpu.fabric.error})"
    return None if gpu.fabric.state == "completed" else f"registration with the NVLink fabric is {gpu.fabric.state}"


def bar_to_cuda(gpu: Gpu, snapshot: Snapshot) -> PlanProblem | None:
    """Why CUDA cannot start on a GPU that is not broken. The message leaves the GPU out."""
    if reason := _fabric_fault(gpu, snapshot):
        fix = (
            "Run Fabric Manager at the driver's version, and read /var/log/fabricmanager.log. On HGX B200 and later it "
            "needs nvlsm and the ib_umad module. In a virtual machine with no NVSwitch, it is the hypervisor's."
        )
        return PlanProblem("driver.fabric-manager", reason, within_reach(snapshot, fix, ask_provider(MEND_FABRIC)))
    if gpu.compute_mode == "prohibited":
        fix = within_reach(
            snapshot, f"Allow CUDA on it: nvidia-smi -c DEFAULT -i {gpu.index}", ask_provider("change that mode")
        )
        return PlanProblem("gpu.health", "the compute mode is Prohibited", fix)
    return None
