"""A host's driver and cards, as its probe found them."""

from pydantic import BaseModel


class Program(BaseModel):
    """A running process."""

    pid: int
    name: str = ""
    user: str = ""

    def __str__(self) -> str:
        return f"{self.name or 'a process'} (pid {self.pid}{f' of {self.user}' if self.user else ''})"


class GpuProcess(Program):
    mib: int | None = None
    lineage: list[int] = []
    """Itself and its ancestors. Empty in a container, where NVML gives the pids of the machine outside."""
    service: str | None = None
    """The working directory of the service that started it."""


class Card(BaseModel):
    index: int
    error: str | None = None
    uuid: str = ""
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    total_mib: int = 0
    used_mib: int = 0
    mig: bool = False
    exclusive: bool = False
    ecc_errors: int = 0
    """Uncorrected ones, since the driver started."""
    processes: list[GpuProcess] | None = []
    """None where the driver does not list them."""

    @property
    def usable(self) -> bool:
        return not self.error and not self.mig

    @property
    def healthy(self) -> bool:
        return self.usable and not self.ecc_errors

    @property
    def label(self) -> str:
        return f"GPU {self.index}, {self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class Driver(BaseModel):
    error: str | None = None
    version: str = "0"
    cards: list[Card] = []

    @property
    def working_cards(self) -> list[Card]:
        return [card for card in self.cards if not card.error]


def numbered(cards: list[Card]) -> str:
    return f"GPU {','.join(str(card.index) for card in cards)}"
