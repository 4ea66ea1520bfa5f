"""Moving a host's services onto a release."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Collection, Iterator

from .. import trials
from ..core import history, records, withdrawals
from ..core.common import HostError, say
from ..core.disk import delete, read_text
from ..core.drafts import Draft, provide_spares, sync_folder
from ..core.drift import reasons_to_reload, reasons_to_start
from ..core.fingerprint import RECORD
from ..core.layout import HEALTH, RELEASE, Layout
from ..core.prefix import owner
from ..core.supervisor import Supervisor
from ..core.systemd import Systemd
from ..probe import services
from ..trials import readiness
from . import lifecycle, rotation

if TYPE_CHECKING:
    from ..protocol.releases import Health, Release, Secrets, ServiceEntry


def drain(health: Health, names: list[str]) -> None:
    """Let those services finish their requests. One that cannot is stopped all the same."""
    drains = {name: call for name in names if name in health and (call := health[name].get("drain"))}
    if drains:
        say(f"draining {', '.join(drains)}")
    for name, result in trials.run(drains).items():
        if result["error"]:
            say(f"{name} is not drained: {result['error']}")


class Switch:
    """Only services that differ are touched. They are judged as they are now, so an interrupted switch can be rerun.

    A service that was withdrawn from a faulty GPU gets its files and stays down, unless it is among those `lifted`.
    """

    changes_files = True

    def __init__(
        self, layout: Layout, release: Release, health: Health, secrets: Secrets, lifted: Collection[str] = ()
    ) -> None:
        self.layout, self.release, self.health, self.secrets = layout, release, health, secrets
        self.wanted = {service["name"]: service for service in release["services"]}
        self.before = history.services(layout)
        withdrawn = withdrawals.applying_to(layout, self.wanted)
        self.held, self.lifted = withdrawn.difference(lifted), withdrawn.intersection(lifted)
        self.running_health = {**health, **history.health_of(layout.current)}
        for name, one in health.items():  # it is reached as it runs, and waited for as long as is asked now
            asked, running = one.get("drain"), self.running_health[name].get("drain")
            if asked and running:
                running["timeout"] = asked["timeout"]
        self.seen = services.observe(layout, secrets)
        for name, seen in self.seen.items():
            # The files seen are the current release's, which this one never ran with.
            if name in self.wanted and name in self.before and seen["digest"] != self.before[name]["digest"]:
                seen["files"] = dict(self.wanted[name]["files"])
        reasons = {name: reasons_to_start(service, self.seen.get(name)) for name, service in self.wanted.items()}
        self.due = {name: why for name, why in reasons.items() if why}
        self.reloads = {
            name: why
            for name, service in self.wanted.items()
            if name not in self.due and (why := reasons_to_reload(service, self.seen[name]))
        }
        # By service, or under None for the release's own files.
        self._drafts: dict[str | None, list[Draft]] = defaultdict(list)
        self._spares: list[Path] = []

    def steps(self) -> Iterator[str]:
        yield from (f"remove {name}" for name in self.seen if name not in self.wanted)
        for name, reasons in self.due.items():
            verb = "restart" if name in self.seen and self.seen[name]["pid"] else "start"
            yield f"leave {name} out of traffic" if name in self.held else f"{verb} {name}: {'; '.join(reasons)}"
        yield from (f"reload {name}: {'; '.join(reasons)}" for name, reasons in self.reloads.items())

    def stage(self, going_back: bool) -> None:
        """Write and sync all that the switch needs, and stop nothing. Only the way back may use up the spare files."""
        self._spares = self.layout.spares if going_back else []
        try:
            if not going_back:
                self._provide_for_the_way_back()
            self._write_drafts()
        except BaseException:
            self.discard()
            raise

    def _write_drafts(self) -> None:
        release, folder = self.release, self.layout.releases / self.release["id"]
        for stack in history.stacks_of(release):
            if not (self.layout.stacks / stack / RECORD).exists():
                raise HostError(
                    f"the stack {stack} is not on the host", "Deploy again, with install_stack() before the switch."
                )
        self._draft(None, folder / RELEASE, records.RELEASE.text(release, 2 if "stacks" in release else 1))
        for service in release["services"]:
            for name, text in service["files"].items():
                self._draft(None, folder / "services" / service["name"] / name, text)
        for name, text in release.get("programs", {}).items():
            self._draft(None, folder / name, text, 0o755)
        if all("secrets" in one for one in self.health.values()):  # and so not the default of a release without
            self._draft(None, folder / HEALTH, records.HEALTH.text({"services": self.health}))
        for name in self.due:
            self._stage_service(self.wanted[name])
        for name in self.reloads:
            self._stage_secrets(self.wanted[name])
        stacks = {"stack": release["stack"], "tools": release.get("tools")}
        links = {folder / name: f"../../stacks/{stack}" for name, stack in stacks.items() if stack}
        for link, target in {**links, self.layout.current: f"releases/{folder.name}"}.items():
            if not link.is_symlink() or os.readlink(link) != target:
                self._drafts[None].append(Draft(link, self._spares).link(target))

    def _provide_for_the_way_back(self) -> None:
        """For each service a definition, a secret and two records of its start, and some for the host's own records."""
        entries = [*self.before.values(), *self.wanted.values()]
        provide_spares(self.layout.spares[0], 3 * len(entries) + 8)
        if any(entry["manager"] == Systemd.name for entry in entries):
            provide_spares(self.layout.spares[1], len(entries) + 2)

    def _stage_service(self, service: ServiceEntry) -> None:
        name, holder = service["name"], services.manager(self.layout, service["manager"])
        lifecycle.prepare(self.layout, service)
        self._draft(name, holder.definition(name), service["definition"])
        self._stage_secrets(service)

    def _stage_secrets(self, service: ServiceEntry) -> None:
        name, ids = service["name"], owner(self.layout.user)
        kept = {key: read_text(self.layout.secret(name, key)) for key in service.get("made_secrets", [])}
        made = {key: value or os.urandom(32).hex() for key, value in kept.items()}
        for key, value in {**made, **self.secrets.get(name, {})}.items():
            self._draft(name, self.layout.secret(name, key), value, 0o400, ids)

    def _draft(
        self, service: str | None, path: Path, text: str, mode: int = 0o644, ids: tuple[int, int] | None = None
    ) -> None:
        if read_text(path) != text or (ids and path.stat().st_uid != ids[0]):
            self._drafts[service].append(Draft(path, self._spares).write(text, mode, ids))

    def _commit(self, service: str | None) -> None:
        for draft in self._drafts.pop(service, []):
            draft.commit()
            sync_folder(draft.target.parent)

    def discard(self) -> None:
        while self._drafts:
            for draft in self._drafts.popitem()[1]:
                draft.discard()

    def run(self, covered: list[str], give_up_early: bool) -> None:
        """After `stage`. `covered` has the pools of workers that other hosts keep serving."""
        try:
            later = self._standbys(covered)
            leaving = [name for name in self.seen if name in self.due or name not in self.wanted]
            self._stop([name for name in leaving if name not in later])
            self._commit(None)
            self._start([name for name in self.due if name not in later])
            self._reload()
            Supervisor(self.layout).quit_if_idle()
            first = {name: one for name, one in self.health.items() if name not in {*later, *self.held}}
            readiness.wait(self.layout, first, give_up_early)
            rotation.put_in(self.layout, self.wanted, first)
            if later:
                self._stop(later)
                self._start(later)
                readiness.wait(self.layout, {name: self.health[name] for name in later}, give_up_early)
                rotation.put_in(self.layout, self.wanted, later)
            withdrawals.keep_only(self.layout, self.held)  # the others are up again, or are gone
        except Exception:
            for name in self.lifted:  # it would otherwise go on restarting, and might register itself
                with suppress(HostError):
                    lifecycle.keep_down(self.layout, name, self.wanted[name]["manager"])
            raise
        finally:
            self.discard()

    def _standbys(self, covered: list[str]) -> list[str]:
        """Where all workers of a model would restart, one goes on serving until the others are back."""
        pools: dict[str, list[str]] = {}
        for name, health in self.health.items():
            for pool in health.get("pools", []):
                pools.setdefault(pool, []).append(name)
        chosen: list[str] = []
        for pool, members in pools.items():
            if (
                pool not in covered
                and len(members) > 1
                and all(one in self.due and one not in chosen for one in members)
            ):
                chosen += [one for one in members if self._can_stand_by(one)][:1]
        return chosen

    def _can_stand_by(self, name: str) -> bool:
        """It serves, and keeps its GPUs and its port, so no other service is about to need them."""
        return bool(
            name in self.seen
            and name not in self.held
            and self.seen[name]["pid"]
            and name in self.before
            and self.before[name]["gpus"] == self.wanted[name]["gpus"]
            and not any(result["error"] for result in trials.run(self.running_health[name]["ready"]).values())
        )

    def _stop(self, names: list[str]) -> None:
        """Before their files change: from here on, a rerun finds them due even if nothing else differs."""
        rotation.take_out(self.layout, names)
        drain(self.running_health, [name for name in names if self.seen[name]["pid"]])
        holders = {name: services.manager(self.layout, self.seen[name]["manager"]) for name in reversed(names)}
        for name, holder in holders.items():
            holder.stop(name)
        for name, holder in holders.items():
            if name not in self.wanted:
                say(f"removing {name}: it is not in the release")
                holder.remove(name)
                delete(self.layout.started(name))
                delete(self.layout.draining(name))
            elif holder.name != self.wanted[name]["manager"]:
                holder.remove(name)
            elif self.changes_files:  # after a loss of power, its old unit must not start on the new files
                holder.disable(name)

    def _start(self, names: list[str]) -> None:
        for name in names:
            self._commit(name)
            if name in self.held:
                say(f"{name} stays out of traffic, since it was taken off a faulty GPU")
                continue
            say(f"starting {name}: {'; '.join(self.due[name])}")
            lifecycle.start(self.layout, self.wanted[name])

    def _reload(self) -> None:
        for name, reasons in self.reloads.items():
            say(f"reloading {name}: {'; '.join(reasons)}")
            if self._drafts.get(name):
                lifecycle.forget_loaded(self.layout, name)
                self._commit(name)
            if pid := self.seen[name]["pid"]:
                lifecycle.reload(self.layout, self.wanted[name], pid)


class Restart(Switch):
    """A switch of some services to the release that they have. Their files and the other services stay as they are."""

    changes_files = False

    def __init__(
        self, layout: Layout, release: Release, names: list[str], gently: bool = False, lifted: Collection[str] = ()
    ) -> None:
        health = history.health_or_default(layout, release)
        super().__init__(layout, release, {name: one for name, one in health.items() if name in names}, {}, lifted)
        self.seen = {name: seen for name, seen in self.seen.items() if name in names}
        asked = {
            name: ["its GPUs are well again" if name in self.lifted else "a restart was asked for"]
            for name in self.wanted
            if name in names
        }
        self.reloads = {name: why for name, why in asked.items() if gently and self._renews_itself(name)}
        self.due = {name: why for name, why in asked.items() if name not in self.reloads}

    def _renews_itself(self, name: str) -> bool:
        """A gateway that is well gets a new worker by a reload, and never closes its port."""
        is_as_deployed = name not in self.due and not self.seen[name]["overrides"]
        return history.is_gateway(self.wanted[name]) and is_as_deployed and self._can_stand_by(name)

    def _write_drafts(self) -> None:
        for name in self.due:
            self._stage_service(self.wanted[name])
