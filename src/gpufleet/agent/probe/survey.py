"""A first look at a host, in one command. It changes nothing."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from ..core import processes, users
from ..core.common import HostError, at_once
from . import kernel, machine, nvml, pythons
from .gpus import optional
from .snapshot import snapshot

if TYPE_CHECKING:
    from ..protocol import readings
    from ..protocol.survey import Activity, Survey

SENSOR_SECONDS = 3
# Of the time. The rest is for the sensors.
SNAPSHOT_SHARE = 0.85


def _activity(uuid: str) -> Activity:
    device = nvml.device_with(uuid)
    return {
        "percent": optional(lambda: nvml.record("nvmlDeviceGetUtilizationRates", device, nvml.Utilization).gpu, None),
        "celsius": optional(lambda: nvml.number("nvmlDeviceGetTemperature", device, nvml.TEMPERATURE_GPU), None),
        "watts": optional(lambda: round(nvml.number("nvmlDeviceGetPowerUsage", device) / 1000), None),
    }


def survey(settings: readings.Settings, timeout: float) -> Survey:
    deadline, seconds = time.monotonic() + timeout, timeout * SNAPSHOT_SHARE
    jobs: dict[str, Callable[[], Any]] = {
        "snapshot": partial(snapshot, settings, [], {}, [], {}, deep=False, timeout=seconds, validating=True),
        "environments": partial(pythons.find, timeout / 2),
    }
    results, unread = at_once(jobs, timeout)
    if "snapshot" in unread:
        raise HostError(f"the probe failed: {unread['snapshot']}", "Try a longer --timeout.")
    found, (environments, unsearched) = results["snapshot"], results.get("environments", ([], {}))
    gpus, listeners = found.get("driver", {}).get("gpus", []), found.get("listeners", [])
    sensors = {gpu["uuid"]: partial(_activity, gpu["uuid"]) for gpu in gpus if "error" not in gpu}
    pids = {one["pid"] for gpu in gpus for one in gpu.get("processes") or []} | {one.get("pid", 0) for one in listeners}
    ages = {str(pid): processes.uptime_of(pid) for pid in pids if pid}
    return {
        "snapshot": found,
        "os": kernel.os_release().get("PRETTY_NAME", os.uname().sysname),
        "kernel": os.uname().release,
        "cpu": machine.cpu(),
        "activity": at_once(sensors, max(1, min(SENSOR_SECONDS, deadline - time.monotonic())), quick=True)[0],
        "ages": {pid: age for pid, age in ages.items() if age is not None},
        "users": {str(one["uid"]): users.numbered(one["uid"]).name for one in listeners},
        "environments": environments,
        "unread": {**unread, **unsearched},
    }
