"""What the services that run a model in GGUF files have in common."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from gpufleet.services.base import PlannedService
from gpufleet.services.language import LanguageService
from gpufleet.services.obstacles import Obstacle
from gpufleet.settings import ModelRef, Text, matching
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

GgufName = Annotated[
    Text,
    matching(
        r"/[^\n]+|\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(:\w[\w.+-]*(/\w[\w.+-]*)*)?",
        "Give a hub id such as Qwen/Qwen3-8B-GGUF:Q4_K_M, or the absolute path of a .gguf file or of its folder.",
    ),
]


class RunsGguf(LanguageService):
    model: GgufName

    def model_refs(self) -> list[ModelRef]:
        model, _, choice = (self.model, "", "") if self.model.startswith("/") else self.model.partition(":")
        return [ModelRef(model, self.revision, self.model_source, gguf=choice)]

    def model_file(self, planned: PlannedService) -> Path:
        """The first of its files. Until that is known it is the folder, and a deploy plans again once it is."""
        size, folder = planned.sizes.get(self.model_refs()[0]), self.folder(planned)
        return folder / size.gguf_files[0].name if size and size.gguf_files else folder

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        size = self.size(planned)
        if size.fault and self.model_refs()[0].from_hub:  # model.files tells of one on the host
            yield Obstacle(size.fault, "Correct `model`.")
