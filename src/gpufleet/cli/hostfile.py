"""hostfile: print a hostfile for the deepspeed launcher."""

from rich.text import Text

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.errors import UsageError
from gpufleet.fleet.host import SET_ADDRESS
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy, is_idle
from gpufleet.report.terminal import show
from gpufleet.services.base import LOOPBACK


def _lines(members: list[HostPlan]) -> list[str]:
    lines, free = [], []
    for host in members:
        assert host.snapshot
        address = host.address or LOOPBACK
        gpus = host.snapshot.driver.gpus if host.on_gpus else []
        taken = {gpu.uuid for service in host.services for gpu in service.gpus}
        idle = [
            str(gpu.index)
            for gpu in host.compute_gpus
            if Occupancy(host).is_healthy(gpu) and gpu.uuid not in taken and is_idle(gpu)
        ]
        lines.append(f"{address} slots={len(gpus) or 1}")
        free.append((address, idle, len(idle) == len(gpus)))
    if not all(whole for *_, whole in free):
        include = "@".join(f"{address}:{','.join(idle)}" for address, idle, _ in free if idle)
        lines.append(
            f"# Some GPUs are in use or unhealthy. For the others: --include {include}"
            if include
            else "# No GPU is free."
        )
    return lines


def _gpu_fault(host: HostPlan) -> str | None:
    assert host.snapshot
    driver = host.snapshot.driver
    if host.must_have_gpus and not host.on_gpus:
        return f"the host has no usable GPU: {driver.error or 'the driver lists no working GPU'}"
    # CUDA would number the GPUs after it otherwise than nvidia-smi does.
    return next((f"GPU {gpu.index}: {gpu.error}" for gpu in driver.gpus if gpu.error and host.on_gpus), None)


def hostfile(inventory: str, limit: str | None, output: str | None, timeout: int) -> int:
    context = Context(inventory, limit)
    plan, failures = context.plan(timeout, with_peers=False)
    examined = [plan[name] for name in context.hosts if plan[name].snapshot]
    # A rank runs in the host's own stack. Beside GPU hosts, one that only runs the controller is no place for it.
    able = [host for host in examined if host.stack or not host.stacks]
    members = [host for host in able if host.on_gpus] or able
    for host in members:
        if host.address is None and len(members) > 1:
            failures[host.host.name] = HostError("the host's address is unknown", SET_ADDRESS)
    for host in able:
        if fault := _gpu_fault(host):
            failures[host.host.name] = HostError(fault, f"invoke validate --limit {host.host.name}")
    if examined and not able and not failures:
        raise UsageError('none of these hosts has a stack of its own for a job\n  fix: Give them "stack": "auto".')
    if not members and not failures:
        raise UsageError("all these hosts are in maintenance")
    if not failures:  # a job on fewer hosts than were asked for would not say so
        show(map(Text, _lines(members)), output)
    return report(failures)
