"""Servers of the OpenAI API: engines, which run a model, and fronts, which pass requests on to those that do."""

import json
import shlex
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar

from gpufleet.agent.actions import drain_engine
from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.protocol.releases import Endpoint
from gpufleet.agent.protocol.results import Answer, ApiKey, Embedding, Generation, HttpStatus
from gpufleet.agent.trials import openai
from gpufleet.errors import PlanProblem
from gpufleet.services.base import (
    DeclaredService,
    Listens,
    PlannedService,
    Results,
    TakesKey,
    Trial,
    answers_trial,
    of_kind,
    trial,
    waiver,
)
from gpufleet.services.language import EMBEDDING, GENERATION, AnswersPrompts, Backend, by_served_name
from gpufleet.services.replicas import Replicated
from gpufleet.settings import Invalid, Seconds, Secret, is_loopback
from gpufleet.snapshot.host import Listener

Backends = list[PlannedService[Backend]]
# The secret of a replica behind a gateway, where the inventory gives it none.
MADE_KEY = "replica_key"


class OpenAIServer(Listens, TakesKey, AnswersPrompts):
    page: ClassVar[str] = "/v1/completions"
    """A route that needs the key, if there is one."""
    page_statuses: ClassVar[tuple[int, ...]] = (401, 405)
    """What a GET of it with no key gives: 401, or another where no key is needed."""

    @abstractmethod
    def served_models(self, planned: PlannedService) -> dict[str, bool]:
        """The names to try it with, each with whether that model embeds."""

    def verify(self, declared: DeclaredService) -> None:
        super().verify(declared)
        if not is_loopback(self.listen) and self.api_key is None and declared.managed:
            fix = 'Add "api_key": {"env": "NAME"}, or remove listen.'
            raise Invalid(f"an API that listens on {self.listen} needs a key", fix, key="api_key")

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        if is_loopback(listener.address) or status == 401:
            return None
        return f"{self.page} is open on {listener.address} with no key"

    def trial_key(self, planned: PlannedService) -> ApiKey | None:
        """Only an unmanaged host is sent the key itself, and it stores no trial."""
        if self.api_key and not planned.managed:
            return {"value": self.api_key.read(planned.workspace)}
        return {"file": file} if (file := self.key_file(planned)) else None

    def page_trial(self, planned: PlannedService) -> Trial[HttpStatus]:
        return answers_trial(planned, self.page, sorted({200, *self.page_statuses}))

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        yield from super().trials(planned)
        if planned.listener:
            yield self.page_trial(planned)

    def client_key(self) -> Secret | None:
        return self.api_key

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        embeds = self.served_models(planned)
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
        if secret := self.client_key():
            value = f"${secret.env}" if secret.env else f"$(cat {shlex.quote(secret.file or '')})"
            key = ["-H", f'"Authorization: Bearer {value}"']
        return f"{what} from {model}", [*map(shlex.quote, words), *key]


class OpenAIEngine(OpenAIServer, Replicated):
    """A program that serves one model itself. A kind adds its `process`, and its `memory_need` for a fit estimate."""

    load_gauges: ClassVar[tuple[str, ...]] = ()
    """The gauges of its /metrics that count running and waiting requests. Without them it is not drained."""

    drain_timeout: Seconds = 120

    def _model(self, planned: PlannedService) -> str:
        return self.served_names(planned.managed)[-1]

    def listen_address(self) -> str | None:
        """Without `listen` it binds what its clients in the fleet need."""
        return self.listen if "listen" in self.model_fields_set else None

    def served_models(self, planned: PlannedService) -> dict[str, bool]:
        return {self._model(planned): self.task_of(planned) == EMBED}

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [] if self.key_file(planned) else [planned.port]

    def _is_routed(self, planned: PlannedService) -> bool:
        return planned.managed and bool(of_kind(planned.clients, OpenAIFront))

    def made_secrets(self, planned: PlannedService) -> list[str]:
        return [MADE_KEY] if self._is_routed(planned) and not self.api_key else []

    def key_file(self, planned: PlannedService) -> str | None:
        return str(planned.secret_file(MADE_KEY)) if self.made_secrets(planned) else super().key_file(planned)

    def health_page(self, planned: PlannedService) -> str:
        """Gateways ask for it every 2 s, with the key. It must give 200 within 8 s, however busy the engine is."""
        return "/health"

    def endpoint(self, planned: PlannedService) -> Endpoint | None:
        if not self._is_routed(planned):
            return None
        return {
            "models": self.served_names(planned.managed),
            "bind": planned.bind,
            "port": planned.port,
            "health_page": self.health_page(planned),
            "secret": "api_key" if self.api_key else MADE_KEY,
        }

    def pools(self, planned: PlannedService) -> list[str]:
        return self.served_names(planned.managed)

    def drain_action(self, planned: PlannedService) -> Trial | None:
        if not self.load_gauges:
            return None
        return trial(drain_engine.drain, planned.host)(
            url=planned.url,
            page=self.page,
            statuses=list(self.page_statuses),
            gauges=list(self.load_gauges),
            key=self.trial_key(planned),
            timeout=self.drain_timeout,
        )

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        samples, tasks = self.gate_samples(planned.ignored), self.possible_tasks(planned)
        if not samples.keys() >= set(tasks):  # the one that is waived may be its own
            return [self.page_trial(planned)]
        judged = trial(openai.ready, planned.host)(
            url=planned.url,
            page=self.page,
            statuses=list(self.page_statuses),
            model=self._model(planned),
            samples={task: samples[task] for task in tasks},
            check=self.generate_check,
            key=self.trial_key(planned),
            timeout=self.sample.timeout,
        )
        return [judged]

    def task_trial(self, planned: PlannedService, task: str) -> Trial[Generation] | Trial[Embedding]:
        server = planned.url, self.page, list(self.page_statuses), self._model(planned)
        key, sample = self.trial_key(planned), self.sample
        if task == GENERATE:
            return trial(openai.generate, planned.host, GENERATION)(*server, sample.prompt, key, sample.timeout)
        gguf = self.size(planned).gguf
        return trial(openai.embed, planned.host, EMBEDDING)(
            *server, sample.texts, key, sample.timeout, self.vectors_folder(planned), gguf.dimensions if gguf else None
        )

    def vectors_folder(self, planned: PlannedService) -> str | None:
        """The folder whose transformers configs tell how many values its vectors must have."""
        return None


def models_behind(front: PlannedService) -> dict[str, Backends]:
    """The fewest names that together lead to every backend that it calls, with those that answer to each."""
    backends = of_kind(front.upstreams, Backend)
    by_name = by_served_name(backends)
    shared = [one.spec.served_names(one.managed)[-1] for one in backends if not one.maintenance]
    return {name: by_name[name] for name in shared}


def answer_of(backend: PlannedService, task: str, results: Results) -> Answer | None:
    return results(backend, GENERATION) if task == GENERATE else results(backend, EMBEDDING)


def _went_well(answer: Answer | None) -> bool:
    return bool(answer and not answer["error"] and "untried" not in answer)


class OpenAIFront(OpenAIServer):
    """It passes each request on to one of the backends among its `upstreams`."""

    def served_models(self, planned: PlannedService) -> dict[str, bool]:
        models = models_behind(planned).items()
        return {name: any(one.spec.task_of(one) == EMBED for one in backends) for name, backends in models}

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        tasks = {task for one in of_kind(planned.upstreams, Backend) for task in one.spec.possible_tasks(one)}
        return (waiver(self.name, check) for check in sorted(map(self.check_of, tasks)) if check in planned.ignored)

    @abstractmethod
    def relay_trial(
        self, planned: PlannedService, model: str, backends: Backends, task: str
    ) -> Trial[Generation] | Trial[Embedding]:
        """How that model's sample is put to it, labelled GENERATION.of(model) or EMBEDDING.of(model)."""

    def relay_trials(self, planned: PlannedService, asked: Collection[str], results: Results) -> Iterator[Trial]:
        """The front picks the backend, so each that it could pick must just have done the same when asked."""
        if not all(one.listener for one in [planned, *self.depends_on(planned.upstreams)]):
            return
        for model, backends in models_behind(planned).items():
            running = [backend for backend in backends if backend.listener]
            for task in (task for task in self.tasks if self.check_of(task) in asked):
                if running and all(_went_well(answer_of(backend, task, results)) for backend in running):
                    yield self.relay_trial(planned, model, backends, task)

    def route_rests_on(self, planned: PlannedService, backends: Backends) -> list[tuple[PlannedService, str]]:
        """The checks, each with its service, whose failure would cut it off from those backends."""
        return []
