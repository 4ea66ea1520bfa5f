"""Who holds each GPU."""

from gpufleet.agent.probe.sensors import DESKTOP
from gpufleet.plan.health import bar_to_cuda, faults_of
from gpufleet.plan.model import HostPlan
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.hardware import MPS_SERVER, Gpu, GpuProcess

# What others may hold of a GPU that counts as free. A desktop with a browser and an editor takes over 3 GiB.
IDLE_SHARE, DESKTOP_SHARE = 0.1, 0.5
BYSTANDERS = (*DESKTOP, MPS_SERVER)


def _is_free(gpu: Gpu, processes: list[GpuProcess], held_mib: int) -> bool:
    share = DESKTOP_SHARE if gpu.display else IDLE_SHARE
    harmless = (one.name.startswith(BYSTANDERS) or one.draws for one in processes)
    return all(harmless) and held_mib < share * gpu.total_mib


def is_idle(gpu: Gpu) -> bool:
    return _is_free(gpu, gpu.processes or [], gpu.used_mib)


class Occupancy:
    def __init__(self, plan: HostPlan) -> None:
        assert plan.snapshot
        self.snapshot = snapshot = plan.snapshot
        self.services = services = plan.services
        self._thresholds = plan.host.settings.thresholds
        self._roots = {seen.pid: name for name, seen in snapshot.services.items() if seen.pid}
        self._roots |= {one.listener.pid: one.name for one in services if one.listener and one.listener.pid}

    def faults(self, gpu: Gpu) -> list[str]:
        """All that keeps it from working, whichever check reports it."""
        bar = bar_to_cuda(gpu, self.snapshot)
        return [one.message for one in faults_of(gpu, self.snapshot, self._thresholds)] + ([bar.message] if bar else [])

    def is_healthy(self, gpu: Gpu) -> bool:
        return gpu.usable and not self.faults(gpu)

    def owner(self, process: GpuProcess) -> str | None:
        """The service that started it."""
        folder, _, name = (process.service or "").rpartition("/")
        if folder == str(self.snapshot.layout.var):
            return name
        return next((self._roots[pid] for pid in process.lineage if pid in self._roots), None)

    def processes_of(self, service: PlannedService) -> list[tuple[Gpu, GpuProcess]]:
        found = [(gpu, process) for gpu in self.snapshot.driver.gpus for process in gpu.processes or []]
        return [(gpu, process) for gpu, process in found if self.owner(process) == service.name]

    def hosts_ours(self, gpu: Gpu) -> bool:
        released = self.snapshot.release.services if self.snapshot.release else []
        running = {name for name, seen in self.snapshot.services.items() if seen.state != "stopped"}
        return any(gpu.uuid in one.gpus and one.name in running for one in released) or any(
            gpu in one.gpus and one.listener and not one.managed for one in self.services
        )

    def _may_hide_ours(self, gpu: Gpu) -> bool:
        """A service runs on it, yet no process is traced to one. Then what has no known owner counts as ours."""
        return self.hosts_ours(gpu) and not any(map(self.owner, gpu.processes or []))

    def unknown_processes(self, gpu: Gpu) -> list[GpuProcess]:
        hidden = self._may_hide_ours(gpu)
        return [one for one in gpu.processes or [] if not self.owner(one) and (one.lineage or not hidden)]

    def others_mib(self, gpu: Gpu) -> int:
        """What would stay in use if all the services stopped."""
        if self._may_hide_ours(gpu):
            return sum(process.mib or 0 for process in self.unknown_processes(gpu))
        ours = sum(process.mib or 0 for process in gpu.processes or [] if self.owner(process))
        return max(gpu.used_mib - ours, sum(process.mib or 0 for process in self.unknown_processes(gpu)))

    def is_free(self, gpu: Gpu) -> bool:
        return _is_free(gpu, self.unknown_processes(gpu), self.others_mib(gpu))

    def _row(self, gpu: Gpu) -> str:
        if gpu.error:
            return gpu.error
        facts = [gpu.name, f"{gpu.used_mib} of {gpu.total_mib} MiB used"]
        facts += ["in MIG mode"] * gpu.mig + ["admits one process"] * gpu.exclusive + self.faults(gpu)
        holders = [f"{self.owner(one)} (pid {one.pid})" if self.owner(one) else str(one) for one in gpu.processes or []]
        facts += [f"held by {' and '.join(holders)}"] * bool(holders)
        given = [service.name for service in self.services if gpu in service.gpus]
        facts += [f"given to {' and '.join(given)}"] * bool(given)
        return ", ".join(facts)

    def table(self) -> str:
        return "".join(f"\n  GPU {gpu.index}: {self._row(gpu)}" for gpu in self.snapshot.driver.gpus)
