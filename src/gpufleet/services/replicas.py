"""Models whose hosts gpufleet chooses."""

from typing import Annotated, Self

from pydantic import BeforeValidator

from gpufleet.services.base import DeclaredService, Service
from gpufleet.services.language import Backend
from gpufleet.settings import Invalid, whole_number


class Replicated(Backend):
    """With `fleet_replicas` its entry only offers the host, and plan/replicas.py decides how many run there."""

    fleet_replicas: Annotated[int, BeforeValidator(whole_number(1, 4000))] | None = None

    @property
    def span(self) -> int:
        """How many hosts one replica takes."""
        return 1

    @property
    def is_placed(self) -> bool:
        return self.fleet_replicas is not None or self.span > 1

    @property
    def one_a_host(self) -> str | None:
        """The key that keeps a host from having a second replica."""
        return "span_hosts" if self.span > 1 else "port" if self.port else "gpus" if self.gpus else None

    def verify(self, declared: DeclaredService) -> None:
        super().verify(declared)
        if self.is_placed and not declared.managed:
            key = "fleet_replicas" if self.fleet_replicas else "span_hosts"
            raise Invalid("gpufleet places nothing on an unmanaged host", "Remove it from this host.", key=key)

    def as_replica(self, name: str) -> Self:
        """A host's further replicas have names of their own, and answer to those of the first."""
        return (
            self
            if name == self.name
            else self.model_copy(update={"name": name, "model_names": self.served_names(True)})
        )

    def as_follower(self) -> Service:
        """What runs on each further host that a replica spans."""
        raise NotImplementedError
