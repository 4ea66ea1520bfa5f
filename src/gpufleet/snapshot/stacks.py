"""The Python environments of a host: gpufleet's stacks, or an unmanaged one."""

from typing import Literal, cast

from gpufleet.agent.protocol import stacks as protocol
from gpufleet.snapshot.reading import Reading, Stored
from gpufleet.snapshot.tooling import DeepSpeed, HostToolkit, Toolkit, Torch


class Extensions(Reading):
    ops: list[str]
    accelerator: str
    built_for_torch: str
    built_for_cuda: str
    torch: str
    torch_cuda: str


class Proof(Reading):
    """The error of each package that did not import, and of each op that did not load."""

    imports: dict[str, str]
    ops: dict[str, str]


class Change(Reading):
    package: str | None = None
    message: str


class Build(Stored):
    """What DeepSpeed's ops are built for."""

    accelerator: Literal["cpu", "cuda"]
    ops: list[str]
    architectures: list[str]
    cpu_type: str | None
    toolkit: HostToolkit | None = None

    def to_json(self) -> protocol.Build:
        """Its digest names folders on hosts, so a field that does not apply is left out."""
        return cast(protocol.Build, self.model_dump(exclude=set() if self.toolkit else {"toolkit"}))


class Runtime(Reading):
    """What a stack and an unmanaged environment have in common."""

    extensions: Extensions | None = None
    proof: Proof | None = None
    torch: Torch | None = None
    deepspeed: DeepSpeed | None = None
    toolkit: Toolkit | None = None


class InstalledStack(Runtime):
    id: str
    name: str
    lock_digest: str
    build: Build
    count: int
    changes: list[Change]


class Distribution(Reading):
    name: str
    version: str
    requires: list[str]


class Environment(Runtime):
    """The one that `python` names on an unmanaged host."""

    missing: bool = False
    python: str = ""
    packages: list[Distribution] = []
