"""The changes that are made to a host outside its prefix: its driver and its firewall."""

from typing import Literal, NotRequired, TypedDict

from .readings import Program, Switches


class DriverRecord(TypedDict):
    state: Literal["installing", "installed"]
    boot: str
    branch: NotRequired[int]
    held: NotRequired[list[str]]
    """The packages that are held beside the driver's own."""


class System(TypedDict):
    names: list[str]
    version: str
    kernel: str
    devices: list[int]
    displays: list[int]
    unenrolled_key: str | None
    users: list[Program]
    runfile: bool
    stale_source: bool
    record: DriverRecord | None


class WantedDriver(TypedDict):
    source: Literal["nvidia", "distribution"]
    distribution: str
    """As NVIDIA's repositories name it."""
    repository: str
    kernel: str
    branch: int
    """The usual one. Where it is not offered, another from `least` to `most` will do."""
    least: int
    most: int
    modules: Literal["open", "proprietary"]
    switches: Switches | None


class DriverRequest(WantedDriver):
    env: dict[str, str]
    """What its downloads run with, secrets included."""


class DriverInstall(DriverRequest):
    held: list[str]
    """From the record of the last install."""
