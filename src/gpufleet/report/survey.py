"""A survey as JSON, as tables for a terminal, and as a page."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rich.text import Text

from gpufleet.fleet.ranges import host_ranges
from gpufleet.report.entries import FAULTS, merged, tally
from gpufleet.report.findings import findings_text
from gpufleet.report.templates import render
from gpufleet.report.terminal import columns, duration
from gpufleet.settings import with_port
from gpufleet.snapshot.hardware import Gpu
from gpufleet.survey.hosts import Activity, Survey, Surveyed, fit_of
from gpufleet.survey.servers import servers_of

Json = dict[str, Any]
# Of a terminal's table. Beyond it, GPUs get a row for each host, and the other tables end early.
MOST_ROWS = 32


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]


def _since(found: Surveyed, pid: int) -> Json:
    """By this machine's clock, since the host's may be wrong."""
    age = found.ages.get(pid)
    began = None if age is None else datetime.fromtimestamp(int(time.time() - age), UTC).isoformat()
    return {"since": began, "seconds": None if age is None else round(age)}


def _gpu(found: Surveyed, gpu: Gpu) -> Json:
    pythons = {pid: one.python for one in found.environments for pid in one.pids}
    processes = [
        one.model_dump(include={"pid", "user", "name", "mib"})
        | _since(found, one.pid)
        | {"python": pythons.get(one.pid)}
        for one in gpu.processes or []
    ]
    facts = gpu.model_dump(include={"index", "name", "uuid", "total_mib", "used_mib", "error", "mig"})
    return facts | found.activity.get(gpu.uuid, Activity()).model_dump() | {"processes": processes}


def _host(found: Surveyed) -> Json:
    snapshot, driver = found.snapshot, found.snapshot.driver
    environments = [
        one.model_dump(exclude={"torch"})
        | {"torch": one.torch and one.torch.version, "cuda": one.torch and one.torch.cuda}
        | {"suits": (fit := fit_of(one.torch, driver)).suits, "reason": fit.reason}
        for one in found.environments
    ]
    return {
        "error": None,
        **found.model_dump(include={"os", "kernel", "cpu"}),
        "memory_mib": snapshot.resources.memory.total >> 20 if snapshot.resources else None,
        "login": snapshot.login,
        "driver": None if driver.error else driver.version,
        "gpus": [_gpu(found, gpu) for gpu in driver.gpus],
        "environments": environments,
        "servers": [
            asdict(one) | {"user": found.users.get(one.uid, "")} | _since(found, one.pid)
            for one in servers_of(snapshot)
        ],
    }


def survey_document(survey: Survey) -> Json:
    silent = dict.fromkeys(("os", "kernel", "cpu", "memory_mib", "login", "driver"))
    hosts = {
        name: _host(survey.hosts[name])
        if name in survey.hosts
        else {"error": survey.failures[name].message, **silent, "gpus": [], "environments": [], "servers": []}
        for name in survey.validation.fleet.hosts
    }
    return {"findings": [one.to_json() for one in survey.findings], "hosts": hosts}


def _span(values: list[int | None], unit: str) -> str:
    known = sorted({value for value in values if value is not None})
    return f"{known[0]}{f'-{known[-1]}' * bool(known[1:])}{unit}" if known else "-"


def _holders(gpus: list[Json]) -> str:
    """A user's processes of one name are told once, with the age of the oldest."""
    alike: dict[str, dict[int, int | None]] = defaultdict(dict)
    for one in (one for gpu in gpus for one in gpu["processes"]):
        alike[f"{one['user'] or '?'}: {one['name'] or 'a process'}"][one["pid"]] = one["seconds"]
    said = []
    for who, ages in alike.items():
        which = f"{len(ages)} pids" if len(ages) > 1 else f"pid {next(iter(ages))}"
        known = [age for age in ages.values() if age is not None]
        said.append(f"{who} ({which}{f', {duration(max(known))}' if known else ''})")
    return ", ".join(said) or "-"


def _kind(gpu: Json) -> str:
    return f"{gpu['name'].removeprefix('NVIDIA ')}{' (MIG)' * gpu['mig']}"


def _gpu_row(host: str, gpus: list[Json]) -> list[str]:
    indexes, working = host_ranges([str(gpu["index"]) for gpu in gpus]), [gpu for gpu in gpus if not gpu["error"]]
    indexes = indexes.replace(" ", "").replace("[", "").replace("]", "")
    if not working:
        return [host, indexes, gpus[0]["error"], *"----"]
    used = _span([round(gpu["used_mib"] / 1024) for gpu in working], "")
    memory = f"{used}/{_span([round(gpu['total_mib'] / 1024) for gpu in working], ' GiB')}"
    sensors = [_span([gpu[key] for gpu in working], unit) for key, unit in (("percent", "%"), ("celsius", " C"))]
    return [host, indexes, " and ".join(dict.fromkeys(map(_kind, working))), memory, *sensors, _holders(working)]


def _gpu_rows(hosts: dict[str, Json], most: float) -> list[list[str]]:
    """A row for each GPU if they fit, or else for those of a host that have the same holders, or for each host."""
    rows: list[list[str]] = []
    for key in (lambda gpu: gpu["index"], lambda gpu: (gpu["error"], gpu["name"], _holders([gpu])), lambda _: None):
        alike = defaultdict(list)
        for name, gpu in ((name, gpu) for name, host in hosts.items() for gpu in host["gpus"]):
            alike[name, key(gpu)].append(gpu)
        if len(rows := [_gpu_row(name, gpus) for (name, _), gpus in alike.items()]) <= most:
            break
    return rows


def _system_row(name: str, host: Json) -> list[str]:
    if host["error"]:
        return [name, "does not answer", *"-----"]
    kinds = Counter(_kind(gpu) or "?" for gpu in host["gpus"])
    gpus = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    memory = f"{host['memory_mib'] / 1024:.0f} GiB" if host["memory_mib"] else "-"
    threads = host["cpu"].rpartition(", ")[2].removesuffix(" threads")
    return [name, host["os"].partition(" (")[0], host["kernel"], threads, memory, host["driver"] or "-", gpus or "-"]


def _environment_row(name: str, one: Json) -> list[str]:
    python = one["python"] + " (in a container)" * one["in_container"]
    verdict = {True: "yes", False: f"no: {one['reason']}", None: one["reason"]}[one["suits"]]
    return [name, python, one["torch"] or "-", one["cuda"] or "-", "yes" if one["pids"] else "-", verdict]


def _server_row(name: str, one: Json) -> list[str]:
    address, gpus = with_port(one["address"], one["port"]), ",".join(map(str, one["gpus"])) or "-"
    return [name, one["engine"], address, one["user"], duration(one["seconds"]), gpus, one["model"] or "-"]


def _merged(rows: list[list[str]]) -> list[list[str]]:
    """Rows that differ only by their host are one."""
    hosts = defaultdict(list)
    for name, *rest in rows:
        hosts[tuple(rest)].append(name)
    return [[host_ranges(list(dict.fromkeys(names))), *rest] for rest, names in hosts.items()]


def _tables(hosts: dict[str, Json], most_rows: float) -> list[Table]:
    def rows(key: str) -> list[tuple[str, Json]]:
        return [(name, one) for name, host in hosts.items() for one in host[key]]

    holding = {(name, one["python"]) for name, gpu in rows("gpus") for one in gpu["processes"]}
    # A host has many Pythons for other things. The JSON lists those too.
    environments = [
        (name, one) for name, one in rows("environments") if one["torch"] or (name, one["python"]) in holding
    ]
    tables = [
        Table(
            "Hosts",
            ["HOST", "SYSTEM", "KERNEL", "CPUS", "RAM", "DRIVER", "GPUS"],
            _merged([_system_row(*pair) for pair in hosts.items()]),
        ),
        Table("GPUs", ["HOST", "GPU", "MODEL", "MEMORY", "LOAD", "TEMP", "HELD BY"], _gpu_rows(hosts, most_rows)),
        Table(
            "Python environments",
            ["HOST", "PYTHON", "TORCH", "CUDA", "IN USE", "SUITS THE HOST"],
            _merged([_environment_row(*pair) for pair in environments]),
        ),
        Table(
            "Model servers",
            ["HOST", "SERVER", "LISTENS ON", "USER", "UP", "GPUS", "MODEL"],
            [_server_row(*pair) for pair in rows("servers")],
        ),
    ]
    return [table for table in tables if table.rows]


def _blind_spots(survey: Survey) -> str | None:
    names = [name for name, found in survey.hosts.items() if not found.snapshot.root]
    hidden = "other users' environments and servers may be missing. Add --sudo."
    return f"{host_ranges(names)}: without root, {hidden}" if names else None


def survey_text(survey: Survey, ok: bool, width: int) -> Iterator[Text]:
    for table in _tables(survey_document(survey)["hosts"], MOST_ROWS):
        yield from columns([table.head, *table.rows[:MOST_ROWS]], width)
        if more := len(table.rows[MOST_ROWS:]):
            yield Text(f"... and {more} more rows, which --format html and --format json have", style="dim")
        yield Text()
    if note := _blind_spots(survey):
        yield Text(f"{note}\n", style="dim")
    yield from findings_text(survey.findings, ok)


def survey_page(survey: Survey, ok: bool) -> str:
    return render(
        "survey.html.j2",
        ok=ok,
        count=len(survey.validation.fleet.hosts),
        tally=tally(survey.findings),
        time=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        note=_blind_spots(survey),
        entries=merged(one for one in survey.findings if one.status in FAULTS),
        tables=_tables(survey_document(survey)["hosts"], float("inf")),
    )
