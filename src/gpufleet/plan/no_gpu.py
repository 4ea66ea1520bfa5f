"""Why a host has no usable GPU, and the fix."""

import re
from dataclasses import dataclass
from typing import Literal

from gpufleet.errors import PlanProblem
from gpufleet.plan.health import REBOOT, ask_provider, within_reach
from gpufleet.snapshot.host import Snapshot

OR_CPU = 'or set "device": "cpu".'
READ_LOG = "read the kernel log: invoke diagnose --host"
NOUVEAU = "Blacklist nouveau, rebuild the initramfs and reboot."
ENROL = (
    "Secure Boot takes only signed modules. Enrol DKMS's key with `mokutil --import`, and confirm it while it boots."
)


@dataclass(frozen=True)
class Complaint:
    pattern: str
    fix: str
    asks_for: Literal["open", "proprietary", "another branch"] | None = None
    """The module that would work."""


# The wording is that of nv.c, nv-pci.c and osapi.c in NVIDIA's open-gpu-kernel-modules, and of Linux's module loader.
# An old display GPU is reported as unsupported whatever ails the others, so that comes after their faults.
COMPLAINTS = (
    Complaint("requires use of the NVIDIA open", "Replace the proprietary modules with the open ones.", "open"),
    Complaint("fallen off the bus", "Power the host off and on. If it comes back, check the GPU's seat and cables."),
    Complaint(r"I/O region .* is invalid", "Turn on Above 4G Decoding in the firmware's settings."),
    Complaint("probe routine was not called|already bound to", "Free the GPU from vfio-pci, or what else holds it."),
    Complaint("RmInitAdapter failed|rm_init_adapter failed|Xid", REBOOT),
    Complaint("not supported by open", "Replace the open modules with the proprietary ones.", "proprietary"),
    Complaint("not supported by the NVIDIA|Legacy drivers", "Change to a branch that runs this GPU.", "another branch"),
    Complaint(
        "No NVIDIA GPU found",
        f"Check that the GPU is seated and powered or, in a virtual machine, passed through, {OR_CPU}",
    ),
    Complaint("disagrees about version|version magic|Unknown symbol", "Build the module again for this kernel."),
    Complaint("unsigned module loading|module.* is rejected", ENROL),
)


def known_complaint(snapshot: Snapshot) -> Complaint | None:
    said = snapshot.kernel_module.complaint or ""
    return next((one for one in COMPLAINTS if re.search(one.pattern, said)), None)


def _with_kernel_log(snapshot: Snapshot, check: str, message: str, fix: str) -> PlanProblem:
    """`fix` is for where the log names no known cause."""
    said, known = snapshot.kernel_module.complaint, known_complaint(snapshot)
    if snapshot.nvidia.nouveau and not snapshot.nvidia.module_version:
        message, fix = f"{message}; nouveau is loaded", NOUVEAU
    elif known:
        fix = within_reach(snapshot, known.fix, ask_provider("fix its driver"))
    return PlanProblem(check, f"no usable GPU: {message}{f'; the kernel log says: {said}' if said else ''}", fix)


def _not_loaded(snapshot: Snapshot) -> PlanProblem:
    module = snapshot.kernel_module
    message = f"module {module.version or 'nvidia'} is installed, but is not loaded"
    if module.complaint is None:
        message += ", and the kernel log cannot be read"
    fix = "Run `modprobe nvidia` as root, which says why. After an install, reboot."
    return _with_kernel_log(snapshot, "driver.module", message, f"{fix} {ENROL}" if module.secure_boot else fix)


def _not_started(snapshot: Snapshot, needed: str) -> PlanProblem:
    """NVML is missing, or finds no module."""
    driver, nvidia, module = snapshot.driver, snapshot.nvidia, snapshot.kernel_module
    check, message = "driver.module", driver.error
    if nvidia.module_version and driver.fault == "no library":
        check, message = "driver.libraries", f"module {nvidia.module_version} is loaded, but there is no NVML"
        fix = "Install the driver's libraries of that version or, in a container, pass them in."
    elif nvidia.in_container:
        fix = f"Start the container with GPUs, or ask its provider for one that has them, {OR_CPU}"
    elif nvidia.module_version:
        message = f"module {nvidia.module_version} is loaded, but NVML does not reach it"
        return _with_kernel_log(snapshot, check, message, "Run nvidia-smi as root, which makes /dev/nvidiactl.")
    elif module.installed:
        return _not_loaded(snapshot)
    elif driver.fault == "no module" and not module.kernel:
        fix = f"Run `modprobe nvidia` as root, and {READ_LOG}"
    elif driver.fault == "no module":
        others = f", only for {', '.join(module.other_kernels)}" * bool(module.other_kernels)
        message = f"the driver's libraries are installed, but no module for kernel {module.kernel}{others}"
        fix = "Run deploys/driver.py, or install this kernel's headers and run `dkms autoinstall`."
    else:
        fix = f"{'Turn nouveau off. ' * nvidia.nouveau}Install NVIDIA driver {needed} or newer, {OR_CPU}"
    return PlanProblem(check, f"no usable GPU: {message}", fix)


def no_gpu(snapshot: Snapshot, needed: str) -> PlanProblem:
    driver, loaded = snapshot.driver, snapshot.nvidia.module_version
    if driver.fault == "mismatch":
        message = f"no usable GPU: {driver.error}{f'; the loaded module is {loaded}' if loaded else ''}"
        fix = "Reboot, to load the module of the upgraded libraries. Hold the driver against unattended upgrades."
        renter = "Remove the NVIDIA driver packages that were installed in the container, and start it again."
        return PlanProblem("driver.libraries", message, within_reach(snapshot, fix, renter))
    if driver.fault in ("silent", "denied") or any(gpu.unmeasured for gpu in driver.gpus):
        fix = f"See whether nvidia-smi answers for this user, and {READ_LOG}"
        if driver.fault == "silent":
            fix = f"Without persistence mode the driver can take half a minute to start: `nvidia-smi -pm 1`. {fix}"
        message = f"the GPUs could not be read: {driver.error or driver.gpus[0].error}"
        return PlanProblem("driver.module", message, fix, unmeasured=True)
    reboot = within_reach(snapshot, REBOOT, ask_provider("reboot it"))
    if driver.fault == "failed":  # a running container can lose its devices when systemd reloads outside
        fix = within_reach(snapshot, REBOOT, "Restart the container. If that does not help, tell its provider.")
        return _with_kernel_log(snapshot, "driver.module", str(driver.error), fix)
    if driver.gpus or driver.fault == "lost":
        causes = [driver.error or "the driver lists no working GPU", *(gpu.error for gpu in driver.gpus[:1])]
        return PlanProblem("gpu.health", f"no usable GPU: {': '.join(map(str, causes))}", reboot)
    if driver.error:
        return _not_started(snapshot, needed)
    fix = f"Check that the host, or its container, is given a GPU, {OR_CPU}"
    return _with_kernel_log(snapshot, "gpu.count", f"driver {driver.version} lists no GPU", fix)
