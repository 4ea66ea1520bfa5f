"""Making a release current, and taking everything away again."""

from __future__ import annotations

from . import services
from .common import Json, say
from .disk import delete, read_text, swap_link, write_record, write_text
from .drift import reasons_to_start
from .layout import Layout
from .prefix import changing, erase, locked, owner
from .supervisor import Supervisor


def _write(layout: Layout, release: Json) -> None:
    folder = layout.releases / release["id"]
    for service in release["services"]:
        for name, text in service["files"].items():
            path = folder / "services" / service["name"] / name
            if read_text(path) != text:
                write_text(path, text)
    for name, text in release.get("programs", {}).items():
        write_text(folder / name, text, 0o755)
    write_record(folder / "release.json", release)
    swap_link(folder / "stack", f"../../stacks/{release['stack']}")


def switch(layout: Layout, release: Json, secrets: Json) -> None:
    """Only services that differ are touched. They are judged as they are now, so an interrupted switch can be rerun."""
    with changing(layout):
        seen = services.observe(layout, secrets)
        wanted = {service["name"]: service for service in release["services"]}
        due = {name: reasons_to_start(service, seen.get(name)) for name, service in wanted.items()}
        # Stopped before their files change: from here on, a rerun finds them due even if nothing else differs.
        for name in reversed(list(seen)):
            holder = services.manager(layout, seen[name]["manager"])
            if name not in wanted:
                say(f"removing {name}: it is not in the inventory")
                holder.remove(name)
                delete(layout.started(name))
                delete(layout.secrets / name)
            elif holder.name != wanted[name]["manager"]:
                holder.remove(name)
            elif due[name]:
                holder.stop(name)
        _write(layout, release)
        swap_link(layout.current, f"releases/{release['id']}")
        for name, service in wanted.items():
            if due[name]:
                say(f"starting {name}: {'; '.join(due[name])}")
                delete(layout.secrets / name)
                for key, value in secrets.get(name, {}).items():
                    write_text(layout.secret(name, key), value, 0o400, owner(layout.user))
                services.start(layout, service)
        Supervisor(layout).quit_if_idle()


def remove(layout: Layout) -> None:
    if not layout.marker.exists():  # then the folders there are someone else's
        return
    with locked(layout):
        services.stop_all(layout)
        for name, seen in services.observe(layout).items():
            services.manager(layout, seen["manager"]).remove(name)
        erase(layout)
