"""What trials are given, and what they find.

Read `error` first: the result of a trial that raised has no other key.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict


class Result(TypedDict):
    error: NotRequired[str | None]
    """None if all went well. `trials.run` adds it where a trial leaves it out."""
    patience: NotRequired[int]
    """For how many seconds a starting service may have this error."""


class HttpStatus(Result):
    status: int


class CommandOutput(Result):
    status: int
    output: str


# Language models


class ApiKey(TypedDict, total=False):
    file: str
    """On the host. Stored trials have only this."""
    value: str


class Sample(TypedDict, total=False):
    """A prompt and what its continuation must hold, or else three texts to embed."""

    prompt: str
    expect: str
    texts: list[str]


# By task. One that is waived is left out.
Samples = dict[str, Sample]


class Answer(Result, total=False):
    untried: str
    """Why the model was not asked."""
    fix: str
    """How to let it be asked, where `untried` is no fault of the service."""
    task: str | None
    """The service's own, where that is why it was not asked."""
    dimensions: int | None
    silent: bool
    """The error is that the time ran out."""
    rejected: bool
    """The error is that the server does not take such a request."""
    busy: bool | None
    """Whether the silent service was computing. None where that cannot be told."""


class Generation(Answer, total=False):
    text: str


class Embedding(Answer, total=False):
    fault: str | None
    """None if the vectors are right."""
    size: int
    like: float
    """The cosine of two like texts."""
    unlike: float


# FastChat


class Models(Result):
    models: list[str]


class WorkerStatus(Models):
    template: NotRequired[str | None]
    """What it prompts chats by, in words. A stock worker, and one that embeds, tell none."""
    template_fault: NotRequired[str | None]
    """Why that is not the model's own."""


class Registry(Models):
    workers: dict[str, list[str]] | None
    """The models at each address. None for a stock controller, which lists only models."""
    silent: NotRequired[list[str]]
    """Those that do not answer the controller's checks now."""
    uptime: NotRequired[float]


# TorchServe


class PredictionRequest(TypedDict):
    json: NotRequired[Any]
    base64: NotRequired[str]
    expect: str
    refuse_nan: NotRequired[bool]
    timeout: int


# By model. None for one that gets no request.
Requests = dict[str, PredictionRequest | None]


class ServedModel(TypedDict):
    registered: bool
    wanted: int
    workers: list[str]
    """The state of each."""
    settings: NotRequired[dict[str, int]]
    prediction: NotRequired[Result]


class Examination(Result):
    key_refused: str | None
    expired: NotRequired[bool]
    renewed: NotRequired[list[str]]
    replaced: NotRequired[bool]
    """Its inference key is no longer the one that it was given."""
    open: NotRequired[bool]
    """It answers without a key."""
    models: dict[str, ServedModel]


class OwnKey(Result):
    key: str | None


class Java(Result):
    major: int


class Files(Result):
    files: list[str]


# torch


class Interpreter(TypedDict):
    """The Python that has torch, and how its services would run."""

    python: str
    stack: str | None
    accelerator: NotRequired[Literal["cpu", "cuda"]]
    cuda_home: NotRequired[str | None]
    user: str | None
    manager: NotRequired[str]


class ScriptResult(Result, total=False):
    user: str
    """Who ran it."""


class Verdict(ScriptResult):
    fault: str | None
    """Why a program refuses its settings."""


class OwnCode(ScriptResult, total=False):
    fault: str | None
    """The error of a model's own code. The other keys come with one."""
    missing: list[str]
    """The modules that it needs, and the stack lacks."""
    mismatch: bool
    """It asked transformers for something that this release does not have."""
    written_for: str
    """The transformers that saved the model, if its files tell."""


class GpuFault(TypedDict):
    places: list[int]
    """The positions of the GPUs among those that were tried."""
    fault: str


class GpuFaults(ScriptResult):
    faults: list[GpuFault]


class ExtensionBuild(ScriptResult):
    op: str
    step: Literal["import", "build", "run", "op"] | None
    """The one that failed."""
    fault: NotRequired[str]
    ran: NotRequired[bool]
    gap: NotRequired[float | None]
    """Between the op's result and torch's. None without DeepSpeed."""


class Rank(TypedDict):
    stage: Literal["start", "join", "reduce", "sum"]
    """How far it got."""
    fault: str | None
    stuck: bool
    rate: NotRequired[float]
    """Its bus bandwidth in GB/s, if it was timed."""


class Ranks(ScriptResult):
    ranks: list[Rank]


class HostRank(Rank, Result):
    unreached: list[int]
    """The ranks that this host could not call. Empty if the all-reduce went well."""


# Gateways


class SeenRoute(TypedDict):
    host: str
    name: str
    address: str
    port: int
    models: list[str]
    state: str
    """up, down, or out where its host has taken it out."""
    check: str
    """How its last health check went."""
    stranger: NotRequired[int]
    """The status that it gives a request with no key."""


class Routes(Result):
    replicas: list[SeenRoute]
    strangers: list[int]
    """The statuses of a request with no key, and of one with a wrong key."""
    passed_on: list[str]
    """Those of the engines' own pages that a client can reach."""
    certificate: str | None
