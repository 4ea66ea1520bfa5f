"""What a kind of service is written with."""

from gpufleet.services.base.instances import (
    DeclaredService,
    Link,
    Peer,
    Pin,
    PlannedService,
    ServicesByKind,
    declared_of_kind,
    is_kind,
    of_kind,
)
from gpufleet.services.base.mixins import (
    HasArchives,
    Listens,
    LoadsOps,
    MakesKeys,
    RetriesWorkers,
    TakesKey,
    archives_of,
    retry_line_of,
)
from gpufleet.services.base.process import Process, Reload, gpu_variables, launcher
from gpufleet.services.base.service import LOOPBACK, GpuRequest, GpuService, Service, waiver
from gpufleet.services.base.trials import ANSWERS, Label, Results, Trial, answers_trial, trial

__all__ = [
    "ANSWERS",
    "LOOPBACK",
    "DeclaredService",
    "GpuRequest",
    "GpuService",
    "HasArchives",
    "Label",
    "Link",
    "Listens",
    "LoadsOps",
    "MakesKeys",
    "Peer",
    "Pin",
    "PlannedService",
    "Process",
    "Reload",
    "Results",
    "RetriesWorkers",
    "Service",
    "ServicesByKind",
    "TakesKey",
    "Trial",
    "answers_trial",
    "archives_of",
    "declared_of_kind",
    "gpu_variables",
    "is_kind",
    "launcher",
    "of_kind",
    "retry_line_of",
    "trial",
    "waiver",
]
