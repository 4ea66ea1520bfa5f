"""TorchServe, by its workers and its predictions. /ping says Healthy without either."""

from collections.abc import Iterator

from gpufleet.agent.protocol.results import ServedModel
from gpufleet.services.base import PlannedService
from gpufleet.services.torchserve import EXAMINATION, JAVA, SNAPSHOTS, TorchServe
from gpufleet.services.torchserve_models import Model
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn

LEAST_JAVA = 17


@check("torchserve.java", services=TorchServe)
def java_is_new_enough(host: Host, service: PlannedService[TorchServe]) -> Iterator[Finding]:
    """TorchServe has Java 17 or newer."""
    result = host.result(service, JAVA)
    if not result["error"] and result["major"] >= LEAST_JAVA:
        yield ok(f"{service.name} has Java {result['major']}")
    elif service.managed and (cause := host.fault(service, "stack.packages", "extensions.abi")):
        yield blocked(cause)
    else:
        message = result["error"] or f"Java is {result['major']}, and TorchServe needs {LEAST_JAVA}"
        yield fail(f"{service.name}: {message}", fix=f"Give it Java {LEAST_JAVA} or newer, through JAVA_HOME.")


@check("torchserve.token", services=TorchServe, needs=["service.running"])
def key_works(host: Host, service: PlannedService[TorchServe]) -> Iterator[Finding]:
    """TorchServe asks for a key, and accepts the one in its key file, which is its `api_key` if it has one.

    An expired key is renewed, with a warning.
    """
    if holder := service.foreign_ports.get("management_port"):
        message = f"{service.name}: {holder}, of another user, holds port {service.ports['management_port']}"
        yield fail(f"{message}, so no key was sent there", fix="Correct management_port in the inventory.")
        return
    result = host.result(service, EXAMINATION)
    print_key = f"invoke key --limit {host.name} --service {service.name}"
    if result["error"]:
        yield unknown(f"{service.name}: its key could not be tried: {result['error']}")
    elif result["key_refused"] and not service.managed and not (service.listener and service.listener.cwd):
        yield unknown(f"{service.name}: {result['key_refused']}", fix="Validate as root, or as its user.")
    elif result["key_refused"]:
        yield fail(
            f"{service.name}: {result['key_refused']}",
            fix=f"A start reads its key file, or makes one: {host.restart(service)}",
        )
    elif result.get("replaced"):
        message = (
            f"{service.name} no longer takes its api_key: its inference key was renewed through its management API"
        )
        yield fail(message, fix=f"A start gives it that key again: {host.restart(service)}")
    elif result["open"]:
        yield warn(f"{service.name} answers without a key", fix="Start it without --disable-token-auth.")
    elif result["renewed"]:
        message = f"{service.name}: its {' and '.join(result['renewed'])} key had expired, and was renewed"
        key = (
            "`properties.token_expiration_min`" if service.managed else "token_expiration_min in its config.properties"
        )
        yield warn(message, fix=f"Raise {key}, and give clients the new key: {print_key}")
    else:
        yield ok(f"{service.name} requires a key, and accepts its own")


@check("torchserve.snapshot", services=TorchServe, needs=["service.running"])
def config_is_not_overridden(host: Host, service: PlannedService[TorchServe]) -> Iterator[Finding]:
    """No old snapshot overrides TorchServe's configuration."""
    jvm = service.listener
    if jvm is None or jvm.env is None:
        yield unknown(f"{service.name}: its process cannot be read", fix="Validate as root, or as its user.")
        return
    config = jvm.env.get("TS_CONFIG_FILE") or dict(zip(jvm.command, jvm.command[1:], strict=False)).get("-f")
    listing = None if config or "-ncs" in jvm.command else host.result(service, SNAPSHOTS)
    snapshots = listing.get("files", []) if listing else []
    fix = "Start it with --ts-config FILE and --ncs, and without TS_CONFIG_FILE."
    if service.managed:
        fix = f"Take TS_CONFIG_FILE out of what its service manager gives it, then: {host.restart(service)}"
    if config and (config.endswith(".cfg") or (service.managed and config != f"{service.files}/config.properties")):
        yield fail(f"{service.name} takes its settings from {config}", fix)
    elif any(name.endswith("-shutdown.cfg") for name in snapshots) or len(snapshots) > 1:
        yield fail(f"{service.name} starts from its last snapshot, not from config.properties", fix)
    elif listing and listing["error"]:
        yield unknown(f"{service.name}: its snapshots cannot be listed: {listing['error']}", fix)
    elif snapshots:
        yield warn(f"{service.name} will start from its snapshot {snapshots[-1]} next time", fix)
    else:
        yield ok(f"{service.name} reads no snapshot")


def _not_renewed(service: PlannedService, refusal: str | None) -> Finding:
    return skip(f"{service.name}: {refusal}, and the inventory ignores torchserve.token, which would renew it")


def _differences(asked: Model, served: ServedModel) -> Iterator[str]:
    count, bounds = len(served["workers"]), asked.worker_bounds
    if not bounds.least <= count <= bounds.most:
        yield f"{count} workers, not the inventory's {bounds}"
    for key, value in served.get("settings", {}).items():
        if asked.config.get(key, value) != value:
            yield f"{key} {value}, not the inventory's {asked.config[key]}"


@check("torchserve.workers", reads_log=True, services=TorchServe, needs=["torchserve.token"])
def workers_are_ready(host: Host, service: PlannedService[TorchServe]) -> Iterator[Finding]:
    """Every planned worker of every model is READY, and the model has the inventory's `workers` and `config`.

    `/ping` is not trusted: it says Healthy with no working model.
    """
    result = host.result(service, EXAMINATION)
    if result["error"]:
        cause = host.fault(service, "service.config")
        yield (blocked(cause) if cause else host.wedged(service, f"{service.name} does not answer: {result['error']}"))
    elif result.get("expired"):
        yield _not_renewed(service, result["key_refused"])
    elif result["key_refused"]:
        yield unknown(f"{service.name}: its models cannot be listed without a key")
    for name, model in result.get("models", {}).items():
        ready, wanted = model["workers"].count("READY"), max(1, model["wanted"])
        if ready >= wanted and (differences := list(_differences(service.spec.models[name], model))):
            if cause := host.fault(service, "service.config"):
                yield blocked(cause)
                continue
            fix = host.restart(service) if service.managed else "start TorchServe with those settings."
            yield warn(f"{service.name}: {name} has {'; '.join(differences)}", f"Correct the inventory. Or: {fix}")
        elif ready >= wanted:
            yield ok(f"{service.name}: {ready} of {wanted} workers of {name} are READY")
        elif cause := host.gpu_fault(service) or host.fault(
            service, "model.files", "service.config", "torchserve.snapshot"
        ):
            yield blocked(cause)
        else:
            state = f"has {ready} of {wanted} workers READY" if model["registered"] else "is not loaded"
            yield fail(f"{service.name}: {name} {state}, whatever /ping says", fix=f"See why: {host.read_log(service)}")


@check("torchserve.predict", reads_log=True, services=TorchServe, needs=["torchserve.workers"])
def sample_is_answered(host: Host, service: PlannedService[TorchServe]) -> Iterator[Finding]:
    """Each model answers its sample request, with no NaN."""
    result = host.result(service, EXAMINATION)
    if result.get("expired"):
        yield _not_renewed(service, result["key_refused"])
        return
    models = result.get("models", {})
    for name, model in service.spec.models.items():
        prediction = models[name].get("prediction") if name in models else None
        if model.sample is None:
            yield unknown(f"{service.name}: {name} has no sample to try", fix=f"Give {name} a sample in the inventory.")
        elif prediction is None:
            yield unknown(f"{service.name}: the sample of {name} could not be tried")
        elif prediction["error"]:
            message = f"{service.name}: {name} fails its sample: {prediction['error']}"
            yield fail(message, fix=f"Check its sample in the inventory, or see why: {host.read_log(service)}")
        else:
            yield ok(f"{service.name}: {name} answers its sample")
