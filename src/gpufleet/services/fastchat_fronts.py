"""FastChat's OpenAI API and web UI."""

from collections.abc import Iterable

from gpufleet.agent.probe.model_task import GENERATE
from gpufleet.agent.protocol.results import Embedding, Generation, HttpStatus
from gpufleet.agent.trials import fastchat, fastchat_gates
from gpufleet.agent.trials.fastchat import API_PAGE, REJOIN_SECONDS
from gpufleet.agent.trials.web import CALL_SECONDS
from gpufleet.services.base import (
    DeclaredService,
    Listens,
    PlannedService,
    Process,
    ServicesByKind,
    Trial,
    answers_trial,
    trial,
)
from gpufleet.services.fastchat import (
    COMMON_FLAGS,
    Member,
    Worker,
    controller_of,
    listening,
    part_process,
    workers_under,
)
from gpufleet.services.language import EMBEDDING, GENERATION
from gpufleet.services.openai import Backends, OpenAIFront, models_behind
from gpufleet.settings import Name, is_loopback
from gpufleet.snapshot.host import Listener


class Front(Member, Listens):
    """A service that takes clients' requests, asks the controller for a worker, and calls that worker itself."""

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        controller = self.find_controller(declared, directory)
        return [controller, *workers_under(controller, directory)]


def _reaches_controller(front: PlannedService) -> Trial:
    return trial(fastchat.reaches_controller, front.host)(url=controller_of(front).url, timeout=CALL_SECONDS)


class Api(Front, OpenAIFront):
    kind = inventory_key = "fastchat_api"
    default_port = 8000
    page = API_PAGE
    generate_check = Worker.generate_check
    reserved_flags = COMMON_FLAGS | {"--controller-address": "controller", "--api-keys": "api_key"}

    name: Name = "fastchat-api"

    def process(self, planned: PlannedService) -> Process:
        env = {"GPUFLEET_API_KEY_FILE": file} if (file := self.key_file(planned)) else {}
        return part_process(planned, "api", ["--controller-address", controller_of(planned).url], env)

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        probes = [_reaches_controller(planned), self.page_trial(planned)]
        models, seconds = {}, 0
        for model, workers in models_behind(planned).items():
            ignored = {check for one in (planned, *workers) for check in one.ignored}
            if samples := workers[0].spec.gate_samples(ignored):
                models[model], seconds = samples, max(seconds, workers[0].spec.sample.timeout)
        if not models or not planned.managed:
            return probes
        judged = trial(fastchat_gates.api, planned.host)(
            url=planned.url,
            controller_url=controller_of(planned).url,
            key=self.trial_key(planned),
            models=models,
            timeout=2 * (seconds + REJOIN_SECONDS),
        )
        return [*probes, judged]

    def relay_trial(
        self, planned: PlannedService, model: str, backends: Backends, task: str
    ) -> Trial[Generation] | Trial[Embedding]:
        route = planned.url, controller_of(planned).url, model, listening(backends)
        sample, key = backends[0].spec.sample, self.trial_key(planned)
        seconds = sample.timeout + REJOIN_SECONDS
        if task == GENERATE:
            return trial(fastchat.api_stream, planned.host, GENERATION.of(model))(*route, sample.prompt, key, seconds)
        return trial(fastchat.api_embed, planned.host, EMBEDDING.of(model))(*route, sample.texts, key, seconds)

    def route_rests_on(self, planned: PlannedService, backends: Backends) -> list[tuple[PlannedService, str]]:
        listed = [(one, "fastchat.registry") for one in (controller_of(planned), *backends)]
        return [(planned, "fastchat.controller"), *listed]


class Web(Front):
    kind = inventory_key = "fastchat_web"
    default_port = 7860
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

    def _answers(self, planned: PlannedService) -> Trial[HttpStatus]:
        return answers_trial(planned, "/", [200, 401, 405])

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        return [_reaches_controller(planned), self._answers(planned)]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        yield from super().trials(planned)
        if planned.listener:
            yield self._answers(planned)
