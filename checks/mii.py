"""DeepSpeed-MII, by a real request. /healthz answers with no model behind it."""

from collections.abc import Iterator

from gpufleet.services.base import PlannedService
from gpufleet.services.mii import Mii
from gpufleet.validation import Finding, Host, blocked, check, fail, ok


@check("mii.generate", reads_log=True, services=[Mii], needs=["service.running"])
def generates_sane_text(host: Host, service: PlannedService) -> Iterator[Finding]:
    """MII continues a prompt with sane text.

    `/healthz` is not trusted: it answers with no model behind it.
    """
    assert isinstance(service.spec, Mii)
    sample, result = service.spec.sample, host.trial(service, "generate")
    if not result["error"] and sample.accepts(result["text"]):
        yield ok(sample.verdict(service.name, result["text"]))
    elif cause := host.gpu_fault(service) or host.fault(
        service, "model.files", "service.config", "gpu.compute", "gpu.p2p"
    ):
        yield blocked(cause)
    elif result["error"]:
        message = f"{service.name} does not generate, whatever /healthz says: {result['error']}"
        yield fail(message, fix=f"See why: {host.read_log(service)}")
    else:
        message = sample.verdict(service.name, result["text"])
        yield fail(message, fix="Check its weights and GPUs. If this model is right to, give it its own sample.")
