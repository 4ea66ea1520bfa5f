"""Which GPUs and hosts a burn-in may load."""

from gpufleet.agent.probe.sensors import DESKTOP, JOB_MIB
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy, is_idle
from gpufleet.services.memory import gib
from gpufleet.snapshot.hardware import Gpu
from gpufleet.validation.load.outcome import Omission

# What a desktop may hold, and a driver that does not tell its own reserve apart.
DESKTOP_MIB, IDLE_WITH_RESERVE_MIB = 1536, 1024
STOP_SERVICES = 'To test it, stop the services: deploy the host with "maintenance": True, and take that key out again.'
FREE_IT = "Run it again when the GPU is free."


def _in_use(gpu: Gpu) -> Omission | None:
    """A container does not see the processes of others, but it does see their memory."""
    processes = gpu.processes or []
    if others := [one for one in processes if not one.name.startswith(DESKTOP)]:
        # What leaves a GPU free for a service, such as a browser, is no reason to refuse its host.
        return Omission(reason=f"it is in use by {others[0]}", fix=FREE_IT, is_expected=is_idle(gpu))
    most = DESKTOP_MIB if gpu.display or processes else JOB_MIB if gpu.reserved_mib else IDLE_WITH_RESERVE_MIB
    held = f"it is in use by something that holds {gib(gpu.used_mib)}"
    return Omission(reason=held, fix=FREE_IT, is_expected=gpu.display) if gpu.used_mib > most else None


def why_not_loaded(gpu: Gpu, host: HostPlan, occupancy: Occupancy) -> Omission | None:
    if occupancy.hosts_ours(gpu) or any(map(occupancy.owner, gpu.processes or [])):
        return Omission(reason="it serves", fix=STOP_SERVICES, is_expected=True)
    if gpu.error or (occupancy.faults(gpu) and "gpu.health" not in host.host.settings.ignore_checks):
        return Omission(reason=gpu.error or occupancy.faults(gpu)[0], fix="Fix that first.")
    if gpu.mig:
        return Omission(reason="it is in MIG mode", fix="Turn MIG off for the test.", is_expected=True)
    if in_use := _in_use(gpu):
        return in_use
    if gpu not in host.compute_gpus:
        return Omission(reason="the host's torch has no code for it", is_expected=True)
    return None


def why_not_joined(host: HostPlan) -> Omission | None:
    """An all-reduce fills the host's network, so nothing on it may serve."""
    assert host.snapshot
    running = any(one.state != "stopped" for one in host.snapshot.services.values())
    if running or any(service.listener for service in host.services):
        return Omission(reason="the host serves", fix=STOP_SERVICES, is_expected=True)
    occupancy = Occupancy(host)
    for gpu in host.compute_gpus:
        if why := why_not_loaded(gpu, host, occupancy):
            return why.model_copy(update={"reason": f"GPU {gpu.index}: {why.reason}"})
    if host.ip is None:
        return Omission(reason="the host has no address at which others could join it", is_expected=True)
    return None
