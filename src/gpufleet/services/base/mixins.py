"""What only some kinds of service have."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from gpufleet.agent.protocol.results import OwnKey
from gpufleet.services.archives import Archive
from gpufleet.services.base.instances import PlannedService
from gpufleet.services.base.service import LOOPBACK, Service
from gpufleet.services.base.trials import Trial
from gpufleet.settings import Address, Secret, SecretSource


class Listens(Service):
    """Clients from outside the fleet call it."""

    listen: Address = LOOPBACK

    def listen_address(self) -> str | None:
        return self.listen


class TakesKey(Service):
    """The inventory may give the key that its clients must send."""

    api_key: Secret | None = None

    def secrets(self) -> dict[str, SecretSource]:
        return {"api_key": self.api_key} if self.api_key else {}

    def key_file(self, planned: PlannedService) -> str | None:
        """Where its process finds the key."""
        return str(planned.secret_file("api_key")) if self.api_key else None


class MakesKeys(Service):
    """It makes its clients' keys itself, and `invoke key` prints them."""

    @abstractmethod
    def key_trial(self, planned: PlannedService, kind: str, renew: bool) -> Trial[OwnKey]: ...


class HasArchives(Service):
    """Its models are archives, which a deploy uploads or builds."""

    @abstractmethod
    def archives(self, workspace: Path) -> list[Archive]: ...


def archives_of(spec: Service, workspace: Path) -> list[Archive]:
    return spec.archives(workspace) if isinstance(spec, HasArchives) else []


class RetriesWorkers(Service):
    """It stays up while its own workers die, so only its log tells a deploy to wait no longer."""

    retry_line: ClassVar[str]
    """What it logs at each such death."""


def retry_line_of(spec: Service) -> str | None:
    return spec.retry_line if isinstance(spec, RetriesWorkers) else None


class LoadsOps(Service):
    """On a GPU it loads ops of DeepSpeed, which its stack must be built with."""

    ops: ClassVar[tuple[str, ...]]
