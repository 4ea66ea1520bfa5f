"""What the services that run one language model have in common."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from gpufleet.agent.trials.judging import garbage, is_sane
from gpufleet.services.base import GpuService, PlannedService
from gpufleet.settings import Invalid, ModelName, ModelRef, Revision, Seconds, Settings, Text, whole_number
from gpufleet.snapshot.models import ModelSize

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


class LanguageService(GpuService):
    model: ModelName
    revision: Revision = "main"
    task: Literal["generate", "embed"] | None = None
    cache_tokens: Annotated[int, BeforeValidator(whole_number(1, 10**8))] | None = None
    sample: Sample = Sample()

    @model_validator(mode="after")
    def _valid_model(self) -> Self:
        self.model_refs()[0].verify()
        return self

    def model_refs(self) -> list[ModelRef]:
        return [ModelRef(self.model, self.revision)]

    def size(self, planned: PlannedService) -> ModelSize:
        return planned.sizes[self.model_refs()[0]]

    def task_of(self, planned: PlannedService) -> str | None:
        """None where neither the inventory nor the files that the plan has seen tell. The host then decides."""
        size = planned.sizes.get(self.model_refs()[0])
        return self.task or (size.task if size else None)
