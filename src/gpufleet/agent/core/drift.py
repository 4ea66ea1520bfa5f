"""How a service differs from its description. The plan, the deploy and the checks all ask here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .disk import digest_of

if TYPE_CHECKING:
    from ..protocol.releases import SeenService, ServiceEntry

PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


def _reloadable(service: ServiceEntry) -> dict[str, str]:
    return {name: service["files"][name] for name in service["reload"]["files"]} if "reload" in service else {}


def reloadable_digest(service: ServiceEntry) -> str | None:
    """Of the files that the service reads again without a restart, if it has any."""
    return digest_of(_reloadable(service)) if "reload" in service else None


def _reloadable_secrets(service: ServiceEntry) -> list[str]:
    return service["reload"].get("secrets", []) if "reload" in service else []


def reasons_to_reload(wanted: ServiceEntry, seen: SeenService) -> list[str]:
    reasons = [f"its {name} has changed" for name in seen["stale_secrets"] if name in _reloadable_secrets(wanted)]
    differing = [name for name, text in _reloadable(wanted).items() if seen["files"].get(name) != text]
    if "reload" in wanted and seen["loaded"] != reloadable_digest(wanted):
        return [*reasons, f"its {' or '.join(differing or wanted['reload']['files'])} has changed"]
    return [*reasons, *(f"{name} was edited" for name in differing)]


def changed_settings(wanted: ServiceEntry, seen: SeenService) -> list[str]:
    """Differences that a deploy puts right, by a restart or by a reload."""
    return _reasons_to_restart(wanted, seen) or reasons_to_reload(wanted, seen)


def _reasons_to_restart(wanted: ServiceEntry, seen: SeenService) -> list[str]:
    if seen["digest"] != wanted["digest"] or seen["manager"] != wanted["manager"]:
        return ["its settings have changed"]
    files = {name: text for name, text in wanted["files"].items() if name not in _reloadable(wanted)}
    reasons = [f"{name} was edited" for name, text in files.items() if seen["files"].get(name) != text]
    reasons += [f"its {name} has changed" for name in seen["stale_secrets"] if name not in _reloadable_secrets(wanted)]
    if seen["definition"] != wanted["definition"]:
        reasons.append(f"its {seen['manager']} file was edited")
    if seen["outdated"]:
        reasons.append("it must load its restored packages or models")
    if not seen["enabled"]:
        reasons.append("it was taken out of service" if seen["state"] == "stopped" else "it would not start at boot")
    # A drop-in is the operator's own: a restart would not undo it.
    if not seen["overrides"]:
        reasons += [f"it runs with another {name}" for name in changed_variables(wanted, seen)]
    return reasons


def changed_variables(wanted: ServiceEntry, seen: SeenService) -> list[str]:
    running = seen["env"] or wanted["env"]
    return [name for name, value in wanted["env"].items() if running.get(name) != value]


def reasons_to_start(wanted: ServiceEntry, seen: SeenService | None) -> list[str]:
    if seen is None:
        return ["it is new"]
    return _reasons_to_restart(wanted, seen) or ([] if seen["state"] == "running" else [f"it is {seen['state']}"])
