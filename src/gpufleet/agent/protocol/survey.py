"""What a survey reads beside a snapshot."""

from typing import TypedDict

from .readings import Snapshot
from .tooling import Torch


class Activity(TypedDict):
    """Of a GPU. None stands for what it does not tell."""

    percent: int | None
    celsius: int | None
    watts: int | None


class FoundEnvironment(TypedDict):
    python: str
    owner: str
    torch: Torch | None
    pids: list[int]
    """The processes that run in it."""
    in_container: bool


class Survey(TypedDict):
    snapshot: Snapshot
    os: str
    kernel: str
    cpu: str
    activity: dict[str, Activity]
    """By the GPU's UUID."""
    ages: dict[str, float]
    """The seconds since its start, by the pid of each process that holds a GPU or listens."""
    users: dict[str, str]
    """By the uid of each listener."""
    environments: list[FoundEnvironment]
    unread: dict[str, str]
    """What could not be read, and why."""
