"""The Python environments of a host: gpufleet's stacks, or an unmanaged one."""

from typing import Any, Literal

from pydantic import BaseModel

from gpufleet.snapshot.tooling import DeepSpeed, HostToolkit, Toolkit, Torch


class Extensions(BaseModel):
    ops: list[str]
    accelerator: str
    built_for_torch: str
    built_for_cuda: str
    torch: str
    torch_cuda: str


class Proof(BaseModel):
    """The error of each package that did not import, and of each op that did not load."""

    imports: dict[str, str]
    ops: dict[str, str]


class Change(BaseModel):
    message: str


class Build(BaseModel):
    """What DeepSpeed's ops are built for."""

    accelerator: Literal["cpu", "cuda"]
    ops: list[str]
    architectures: list[str]
    cpu_type: str | None
    toolkit: HostToolkit | None = None

    def to_json(self) -> dict[str, Any]:
        """Its digest names folders on hosts, so a field that does not apply is left out."""
        return self.model_dump(exclude=set() if self.toolkit else {"toolkit"})


class Runtime(BaseModel):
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


class Distribution(BaseModel):
    name: str
    version: str
    requires: list[str]


class Environment(Runtime):
    """The one that `python` names on an unmanaged host."""

    missing: bool = False
    python: str = ""
    packages: list[Distribution] = []
