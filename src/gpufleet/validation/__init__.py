"""What a check is written with."""

from gpufleet.validation.findings import Finding, blocked, fail, ok, skip, unknown, warn
from gpufleet.validation.host import Host
from gpufleet.validation.registry import check

__all__ = ["Finding", "Host", "blocked", "check", "fail", "ok", "skip", "unknown", "warn"]
