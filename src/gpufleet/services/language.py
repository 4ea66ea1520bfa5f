"""What the services that run one language model have in common."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.protocol.results import Embedding, Generation, OwnCode, Samples
from gpufleet.agent.trials.judging import EMBED_CHECK, garbage, is_sane
from gpufleet.agent.trials.own_code import rehearse
from gpufleet.errors import PlanProblem
from gpufleet.services import own_code
from gpufleet.services.base import (
    DeclaredService,
    GpuService,
    Label,
    PlannedService,
    Results,
    Service,
    Trial,
    trial,
    waiver,
)
from gpufleet.settings import Invalid, ModelName, ModelRef, NamesModel, Seconds, Settings, Text, matching, whole_number
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.models import NOT_TOLD, ModelSize

GENERATION = Label[Generation](GENERATE)
EMBEDDING = Label[Embedding](EMBED)
OWN_CODE = Label[OwnCode]("own code")
# A text, a like one and an unlike one. The like one shares words too, so a model of any language can tell.
TEXTS = (
    "The cat sleeps on the warm sofa.",
    "A cat is asleep on the warm couch.",
    "Quarterly tax returns are due by 15 April.",
)


class Sample(Settings):
    """Any working language model can count on, whatever its language or chat template."""

    prompt: Text = "11, 12, 13, 14, 15, 16,"
    expect: Text | None = None
    like: Text | None = None
    unlike: Text | None = None
    timeout: Seconds = 60

    @model_validator(mode="after")
    def _three_texts(self) -> Self:
        if (self.like or self.unlike) and not (self.like and self.unlike and "prompt" in self.model_fields_set):
            raise Invalid("an embedding's sample has three texts", "Give prompt, like and unlike.")
        return self

    @property
    def texts(self) -> list[str]:
        return [self.prompt, self.like, self.unlike] if self.like and self.unlike else list(TEXTS)

    @property
    def expected(self) -> str:
        return self.expect if self.expect is not None else "" if "prompt" in self.model_fields_set else "17"

    def accepts(self, text: str) -> bool:
        return is_sane(text, self.expected)

    def verdict(self, service: str, text: str) -> str:
        if self.accepts(text):
            return f"{service} continued {self.prompt!r} with {text!r}"
        return f"{service} {garbage(self.prompt, text)}"


class AnswersPrompts(Service):
    """Its answers are judged by checks/model_answers.py."""

    generate_check: ClassVar[str]
    """The id under which its text is judged. Kinds may share one."""
    tasks: ClassVar[tuple[str, ...]] = (GENERATE, EMBED)

    @classmethod
    def check_of(cls, task: str) -> str:
        return cls.generate_check if task == GENERATE else EMBED_CHECK


class LanguageService(GpuService, AnswersPrompts, NamesModel):
    """It runs one language model, which gpufleet fetches, sizes and judges."""

    no_text: ClassVar[str] = "does not finish a stream"
    """How a finding says that a generation failed."""

    model: ModelName
    task: Literal["generate", "embed"] | None = None
    cache_tokens: Annotated[int, BeforeValidator(whole_number(1, 10**8))] | None = None
    sample: Sample = Sample()

    @model_validator(mode="after")
    def _valid_model(self) -> Self:
        self.model_refs()[0].verify()
        return self

    def model_refs(self) -> list[ModelRef]:
        return [self.ref_to(self.model)]

    def folder(self, planned: PlannedService) -> Path:
        """Where its model's files are on the host."""
        return planned.layout.model(self.model_refs()[0].id, self.revision)

    def size(self, planned: PlannedService) -> ModelSize:
        return planned.sizes[self.model_refs()[0]]

    def auto_class(self, planned: PlannedService, gpus: list[Gpu]) -> str | None:
        """The class of transformers that it loads its model with, if it lets the model's own code stand in for that."""
        return None

    def remarks(self, planned: PlannedService) -> Iterator[PlanProblem]:
        size = planned.sizes.get(self.model_refs()[0])
        if size and size.own_code and self.auto_class(planned, planned.gpus):
            yield own_code.note(self.name, self.model, size, planned.layout.user)
        if size and (size.error or "").startswith(NOT_TOLD) and not planned.gpus:  # with GPUs, the fit's note has it
            yield PlanProblem("model.files", f"{self.name}: its model is unknown: {size.error}", "")

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        size, auto_class = self.size(planned), self.auto_class(planned, planned.gpus)
        # A model that the plan could not size has come by now, and only the host has seen it.
        if not (auto_class and (size.own_code or size.error)) or own_code.CHECK in planned.ignored:
            return []
        # Code of another repository is found in the service's own hub cache.
        cache = {} if "HF_HOME" in self.env else {"HF_HUB_CACHE": f"{planned.work}/.cache/huggingface/hub"}
        rehearsal = trial(rehearse, planned.host, OWN_CODE)(
            runtime=planned.interpreter,
            folder=str(self.folder(planned)),
            auto_class=auto_class,
            generates=self.task_of(planned) != EMBED and auto_class != "AutoConfig",
            env={"HF_HUB_OFFLINE": "1", **cache, **self.env},
            timeout=self.start_timeout,
        )
        return [rehearsal]

    def preflight_problems(self, planned: PlannedService, results: Results) -> Iterator[PlanProblem]:
        found = results(planned, OWN_CODE)
        if found and found.get("fault") and planned.lock:
            yield own_code.refusal(self.model, found, planned.lock)

    def task_of(self, planned: PlannedService) -> str | None:
        """None where neither the inventory nor the files that the plan has seen tell. The host then decides."""
        size = planned.sizes.get(self.model_refs()[0])
        return self.task or (size.task if size else None)

    def possible_tasks(self, planned: PlannedService) -> list[str]:
        known = self.task_of(planned)
        return [task for task in self.tasks if known in (None, task)]

    def gate_samples(self, ignored: Collection[str]) -> Samples:
        """What a deploy asks it, for each task that the inventory allows and does not waive."""
        samples: Samples = {
            GENERATE: {"prompt": self.sample.prompt, "expect": self.sample.expected},
            EMBED: {"texts": self.sample.texts},
        }
        tasks = [task for task in self.tasks if self.task in (None, task) and self.check_of(task) not in ignored]
        return {task: samples[task] for task in tasks}

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        checks = map(self.check_of, self.possible_tasks(planned))
        return (waiver(self.name, check) for check in checks if check in planned.ignored)

    @abstractmethod
    def task_trial(self, planned: PlannedService, task: str) -> Trial[Generation] | Trial[Embedding]:
        """How its sample is put to it, labelled GENERATION or EMBEDDING."""

    def model_trials(self, planned: PlannedService, asked: Collection[str]) -> Iterable[Trial]:
        tasks = self.possible_tasks(planned) if planned.listener else []
        return [self.task_trial(planned, task) for task in tasks if self.check_of(task) in asked]

    def silence_rests_on(self, planned: PlannedService, results: Results) -> tuple[str, ...]:
        """The checks whose failure would explain why it gave no answer."""
        return "model.files", "service.config", "gpu.compute", "gpu.p2p"


class Backend(LanguageService):
    """Clients ask for its model by name, and services with a name in common share the load."""

    model_names: Annotated[list[Annotated[Text, matching(r"[^,\s-][^,]*", "Use no comma.")]], Field(min_length=1)] = []

    def served_names(self, managed: bool) -> list[str]:
        """Its own name, and last the model's, which all its replicas have."""
        default = self.model.rstrip("/").rpartition("/")[2].replace(",", "_")
        return self.model_names or list(dict.fromkeys([self.name, default] if managed else [default]))


Replica = TypeVar("Replica", bound=DeclaredService[Backend] | PlannedService[Backend])


def by_served_name(backends: Iterable[Replica]) -> dict[str, list[Replica]]:
    """Who serves each model, whatever their kinds."""
    found = defaultdict(list)
    for backend in backends:
        for name in backend.spec.served_names(backend.managed):
            found[name].append(backend)
    return dict(found)
