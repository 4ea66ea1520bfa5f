"""What language models answer, by themselves and through a front. Each is asked only for what its task is."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.protocol.results import Answer
from gpufleet.services import KINDS
from gpufleet.services.base import PlannedService, is_kind
from gpufleet.services.language import EMBEDDING, GENERATION, AnswersPrompts, LanguageService
from gpufleet.services.openai import Backends, OpenAIFront, answer_of, models_behind
from gpufleet.validation import Finding, Host, Measurement, blocked, check, fail, ok, skip, unknown

Model = PlannedService[LanguageService]
Front = PlannedService[OpenAIFront]


def _task(host: Host, model: Model) -> str | None:
    """As planned or, failing that, as a trial found it."""
    answers = {task: answer_of(model, task, host.result_or_none) for task in model.spec.tasks}
    found = (answer.get("task", task) for task, answer in answers.items() if answer and not answer["error"])
    return model.spec.task_of(model) or next(found, None)


def _no_answer(host: Host, model: Model, task: str, answer: Answer) -> Finding | None:
    """Why there is nothing to judge."""
    if "untried" in answer:
        if "fix" in answer:
            return unknown(f"{model.name} was not tried: {answer['untried']}", answer["fix"])
        message = f"{model.name} is meant to {task}, but {answer['untried']}"
        cause = host.fault(model, "service.config")
        return blocked(cause) if cause else fail(message, "Correct its task or model in the inventory.")
    if not answer["error"]:
        return None
    if answer.get("rejected") and _task(host, model) is None:
        message = f"{model.name} does not {task}, and its task is not known: {answer['error']}"
        cause = host.fault(model, "model.files")
        return blocked(cause) if cause else unknown(message, 'Give it "task": "generate" or "embed" in the inventory.')
    same_fault = [model.spec.generate_check] if task == EMBED and _task(host, model) is None else []
    cause = host.fault(model, *same_fault) or host.gpu_fault(model)
    if cause := cause or host.fault(model, *model.spec.silence_rests_on(model, host.result_or_none)):
        return blocked(cause)
    message = f"{model.name} {model.spec.no_text if task == GENERATE else 'gives no embeddings'}: {answer['error']}"
    busy, read_log = answer.get("busy", False), f"See why: {host.read_log(model)}"
    if busy:
        fix = "Add workers, or raise its sample's timeout."
        return fail(f"{message}. It is computing, so it may be overloaded", fix)
    # `repair` must not restart what may only be overloaded.
    return fail(message, read_log) if busy is None else replace(host.wedged(model, message), fix=read_log)


def _wrong_answer(host: Host, model: Model, message: str) -> Finding:
    if cause := host.gpu_fault(model) or host.fault(model, "model.files", "gpu.compute", "gpu.p2p"):
        return blocked(cause)
    return fail(message, fix="Check its weights, dtype and GPUs. If this model is right to, give it its own sample.")


def _text_of(host: Host, model: Model) -> Finding:
    sample, result = model.spec.sample, host.result(model, GENERATION)
    if finding := _no_answer(host, model, GENERATE, result):
        return finding
    verdict = sample.verdict(model.name, result["text"])
    return ok(verdict) if sample.accepts(result["text"]) else _wrong_answer(host, model, verdict)


def _vectors_of(host: Host, model: Model) -> Finding:
    result = host.result(model, EMBEDDING)
    if finding := _no_answer(host, model, EMBED, result):
        return finding
    if result["fault"]:
        return _wrong_answer(host, model, f"{model.name} gives wrong embeddings: {result['fault']}")
    cosines = {"like": result["like"], "unlike": result["unlike"]}
    return ok(
        f"{model.name} gives vectors of {result['size']} values that repeat; "
        f"like texts have a cosine of {result['like']:.2f}, and unlike ones {result['unlike']:.2f}",
        measurements=[
            Measurement("cosine", value, labels={"service": model.name, "texts": texts})
            for texts, value in cosines.items()
        ],
    )


def _relayed(host: Host, front: Front, name: str, backends: Backends, task: str) -> tuple[Answer | None, str | None]:
    """What the front answered for that model, and what is wrong with it."""
    if task == EMBED:
        vectors = host.result_or_none(front, EMBEDDING.of(name))
        fault = (vectors["error"] or vectors.get("fault")) if vectors else None
        return vectors, fault and f"does not give the embeddings of {name}: {fault}"
    text = host.result_or_none(front, GENERATION.of(name))
    if text and text["error"]:
        return text, f"does not stream {name}: {text['error']}"
    if text and "untried" not in text and not backends[0].spec.sample.accepts(text["text"]):
        return text, f"streams garbage from {name}: {text['text']!r}"
    return text, None


def _through(host: Host, front: Front, name: str, backends: Backends, task: str) -> Finding:
    answer, fault = _relayed(host, front, name, backends, task)
    if answer and "untried" not in answer and not fault:
        done = f"streams {name} to a proper end" if task == GENERATE else f"gives the embeddings of {name}"
        return ok(f"{front.name} {done}")
    own_checks = [(backend, backend.spec.check_of(task)) for backend in backends]
    if ignoring := next((one for one, check_id in own_checks if check_id in one.ignored and not answer), None):
        return skip(f"{front.name}: {name} is not tried, since {ignoring.host} ignores this check")
    for service, check_id in [*front.spec.route_rests_on(front, backends), *own_checks]:
        if cause := host.fault(service, check_id):
            return blocked(cause)
    if fault:
        return fail(f"{front.name} {fault}", fix=f"See why: {host.read_log(front)}")
    reason = answer["untried"] if answer else "not each of its workers could be tried first"
    return unknown(f"{front.name}: {name} was not tried: {reason}")


def _does(host: Host, backends: Backends, task: str) -> bool:
    """Where no backend's task is known, a model counts as generating, so that it is reported once."""
    known = {_task(host, backend) for backend in backends} - {None}
    return task in (known or {GENERATE})


def _answers(host: Host, service: PlannedService, task: str) -> Iterator[Finding]:
    if is_kind(service, LanguageService):
        if (known := _task(host, service)) not in (None, task):
            yield skip(f"{service.name}: its task is to {known}")
        else:
            yield _text_of(host, service) if task == GENERATE else _vectors_of(host, service)
    elif is_kind(service, OpenAIFront):
        models = {name: backends for name, backends in models_behind(service).items() if _does(host, backends, task)}
        yield from (_through(host, service, name, backends, task) for name, backends in models.items())
        if not models:
            yield skip(f"{service.name} has no workers that {task}")


def generates_sane_text(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Each of that engine's services continues a prompt with sane text to a proper end, and so does an API before it.

    See [sane text](checks.md#sane-text).
    """
    return _answers(host, service, GENERATE)


def vectors_are_right(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Vectors have the model's size, repeat, and put like texts nearer than unlike ones.

    That is for each service that embeds, and through the API for each such model.
    """
    return _answers(host, service, EMBED)


def _kinds_by_check(task: str) -> dict[str, list[type[AnswersPrompts]]]:
    found = defaultdict(list)
    for kind in KINDS:
        if issubclass(kind, AnswersPrompts) and task in kind.tasks:
            found[kind.check_of(task)].append(kind)
    return found


# Such as fastchat.generate, mii.generate and model.embeddings.
CHECKS = [
    check(check_id, services=kinds, needs=["service.running"], reads_log=True)(function)
    for task, function in ((GENERATE, generates_sane_text), (EMBED, vectors_are_right))
    for check_id, kinds in _kinds_by_check(task).items()
]
