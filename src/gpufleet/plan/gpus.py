"""Which of a host's GPUs count."""

from collections.abc import Collection, Iterable

from gpufleet.fleet.host import FleetHost
from gpufleet.services.base import Service
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot


def _is_used(gpu: Gpu, specs: Iterable[Service], snapshot: Snapshot) -> bool:
    for spec in specs:
        request, before = spec.gpu_request(), snapshot.remembered(spec.name)
        if {gpu.index, gpu.uuid} & set(request.ids or (before.gpus if before else ())):
            return True
    return False


def own_gpus(host: FleetHost, snapshot: Snapshot, given: Collection[int] = ()) -> list[Gpu]:
    """List all GPUs, the broken ones too, but for display GPUs that no service names, has or is `given`."""
    displays = snapshot.driver.display_gpus
    unused = {
        gpu.index for gpu in displays if gpu.index not in given and not _is_used(gpu, host.services.values(), snapshot)
    }
    return [gpu for gpu in snapshot.driver.gpus if gpu.index not in unused]


def deciding_gpus(host: FleetHost, snapshot: Snapshot, specs: Collection[Service]) -> list[Gpu]:
    """List the GPUs that the stack of those services must suit. Where each names its GPUs, no other will be used."""
    gpus = own_gpus(host, snapshot)
    requests = [request for spec in specs if (request := spec.gpu_request()).count]
    if not requests or not all(request.ids for request in requests):
        return gpus
    named = [gpu for gpu in gpus if not gpu.error and _is_used(gpu, specs, snapshot)]
    return named or gpus


def with_only(gpus: list[Gpu], snapshot: Snapshot) -> Snapshot:
    """Return the snapshot as if the host had no other GPUs."""
    if len(gpus) == len(snapshot.driver.gpus):
        return snapshot
    return snapshot.model_copy(update={"driver": snapshot.driver.model_copy(update={"gpus": gpus})})
