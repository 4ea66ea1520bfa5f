"""FastChat's OpenAI API and web UI."""

import json
import shlex
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.trials.fastchat import API_PAGE, REJOIN_SECONDS
from gpufleet.agent.trials.fastchat_gates import CHECKS
from gpufleet.agent.trials.web import CALL_SECONDS
from gpufleet.errors import PlanProblem
from gpufleet.services.base import (
    LOOPBACK,
    DeclaredService,
    PlannedService,
    Process,
    ServicesByKind,
    Trial,
    Tried,
    waiver,
)
from gpufleet.services.fastchat import (
    COMMON_FLAGS,
    Member,
    Worker,
    controller_call,
    controller_of,
    listening,
    part_process,
    workers_of,
    workers_under,
)
from gpufleet.settings import Address, Invalid, Name, Secret, is_loopback
from gpufleet.snapshot.host import Listener


class Front(Member):
    """A service that takes clients' requests, asks the controller for a worker, and calls that worker itself."""

    page: ClassVar[str]

    listen: Address = LOOPBACK

    def listen_address(self) -> str:
        return self.listen

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        controller = self.find_controller(declared, directory)
        return [controller, *workers_under(controller, directory)]

    def _answers(self, planned: PlannedService) -> Trial:
        arguments = {"url": planned.url + self.page, "statuses": [200, 401, 405]}
        return Trial(planned.host, "web.answers", arguments, CALL_SECONDS, ("service.running", "host.ports"))

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        return [controller_call(planned, controller_of(planned), "reaches_controller"), self._answers(planned)]

    def trials(self, planned: PlannedService) -> dict[str, Trial]:
        return super().trials(planned) | ({"answers": self._answers(planned)} if planned.listener else {})


def models_behind(front: PlannedService) -> dict[str, list[PlannedService]]:
    """The fewest names that together lead to every worker, with the workers that answer to each."""
    by_name: dict[str, list[PlannedService]] = {}
    shared = []
    for worker in workers_of(front):
        names = spec_of(worker).served_names(worker.managed)
        shared += [] if worker.maintenance else names[-1:]
        for name in names:
            by_name.setdefault(name, []).append(worker)
    return {name: by_name[name] for name in shared}


def spec_of(worker: PlannedService) -> Worker:
    assert isinstance(worker.spec, Worker)
    return worker.spec


def _went_well(result: dict[str, Any] | None) -> bool:
    return bool(result and not result["error"] and "untried" not in result)


class Api(Front):
    kind = inventory_key = "fastchat_api"
    default_port = 8000
    page = API_PAGE
    reserved_flags = COMMON_FLAGS | {"--controller-address": "controller", "--api-keys": "api_key"}

    name: Name = "fastchat-api"
    api_key: Secret | None = None

    def verify(self, declared: DeclaredService) -> None:
        if not is_loopback(self.listen) and self.api_key is None and declared.managed:
            fix = 'Add "api_key": {"env": "NAME"}, or remove listen.'
            raise Invalid(f"an API that listens on {self.listen} needs a key", fix, key="api_key")

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        if is_loopback(listener.address) or status == 401:
            return None
        return f"{self.page} is open on {listener.address} with no key"

    def secrets(self) -> dict[str, Secret]:
        return {"api_key": self.api_key} if self.api_key else {}

    def process(self, planned: PlannedService) -> Process:
        env = {"GPUFLEET_API_KEY_FILE": str(planned.secret_file("api_key"))} if self.api_key else {}
        return part_process(planned, "api", ["--controller-address", controller_of(planned).url], env)

    def _key(self, planned: PlannedService) -> dict[str, str] | None:
        if self.api_key is None:
            return None
        if planned.managed:
            return {"file": str(planned.secret_file("api_key"))}
        return {"value": self.api_key.read(planned.workspace)}

    def _route(self, planned: PlannedService) -> dict[str, Any]:
        return {"url": planned.url, "controller_url": controller_of(planned).url, "key": self._key(planned)}

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        models, seconds = {}, 0
        for model, workers in models_behind(planned).items():
            ignored = {check for one in [planned, *workers] for check in one.ignored}
            if samples := spec_of(workers[0]).gate_samples(ignored):
                models[model], seconds = samples, max(seconds, spec_of(workers[0]).sample.timeout)
        if not models or not planned.managed:
            return super().readiness_probes(planned)
        arguments = self._route(planned) | {"models": models}
        judged = Trial(planned.host, "fastchat_gates.api", arguments, 2 * (seconds + REJOIN_SECONDS))
        return [*super().readiness_probes(planned), judged]

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        checks = {CHECKS[task] for one in workers_of(planned) for task in spec_of(one).possible_tasks(one)}
        return (waiver(self.name, check) for check in sorted(checks) if check in planned.ignored)

    def later_trials(self, planned: PlannedService, asked: Collection[str], tried: Tried) -> dict[str, Trial]:
        """The controller picks the worker, so each that it could pick must just have done the same when asked."""
        found = {}
        for model, workers in (
            models_behind(planned).items() if planned.listener and controller_of(planned).listener else ()
        ):
            sample, running = spec_of(workers[0]).sample, [worker for worker in workers if worker.listener]
            calls: dict[str, tuple[str, str, dict[str, Any]]] = {
                GENERATE: (f"stream {model}", "fastchat.api_stream", {"prompt": sample.prompt}),
                EMBED: (f"embed {model}", "fastchat_tasks.api_embed", {"texts": sample.texts}),
            }
            for task, (label, action, inputs) in calls.items():
                if CHECKS[task] in asked and running and all(_went_well(tried(worker, task)) for worker in running):
                    arguments = self._route(planned) | {"model": model, "workers": listening(workers)} | inputs
                    found[label] = Trial(planned.host, action, arguments, sample.timeout + REJOIN_SECONDS)
        return found

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        embeds = {
            model: any(spec_of(one).task_of(one) == EMBED for one in workers)
            for model, workers in models_behind(planned).items()
        }
        model = min(embeds, key=embeds.__getitem__, default=None)
        if model is None:
            return None
        question = "What is the capital of France?"
        body: dict[str, Any] = {"model": model}
        if embeds[model]:
            what, words = "Get an embedding", [f"{planned.url}/v1/embeddings"]
            body["input"] = question
        else:
            what, words = "Stream an answer", ["-N", f"{planned.url}/v1/chat/completions"]
            body |= {"stream": True, "temperature": 0, "max_tokens": 40}
            body["messages"] = [{"role": "user", "content": question}]
        words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
        key = []
        if self.api_key:
            value = f"${self.api_key.env}" if self.api_key.env else f"$(cat {shlex.quote(self.api_key.file or '')})"
            key = ["-H", f'"Authorization: Bearer {value}"']
        return f"{what} from {model}", [*map(shlex.quote, words), *key]


class Web(Front):
    kind = inventory_key = "fastchat_web"
    default_port = 7860
    page = "/"
    start_needs = ("fastchat.controller",)
    reserved_flags = COMMON_FLAGS | {"--controller-url": "controller", "--share": "listen"}

    name: Name = "fastchat-web"

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        if is_loopback(listener.address) or any(word.startswith("--gradio-auth") for word in listener.command):
            return None
        return f"the web UI is open on {listener.address} with no login"

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        words = planned.listener.command if planned.listener and not planned.managed else self.args
        return [] if any(word.startswith("--gradio-auth") for word in words) else [planned.port]

    def process(self, planned: PlannedService) -> Process:
        arguments = ["--controller-url", controller_of(planned).url, "--model-list-mode", "reload"]
        env = {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": f"{planned.work}/gradio"}
        return part_process(planned, "web", arguments, env)
