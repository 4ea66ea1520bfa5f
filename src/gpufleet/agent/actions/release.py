"""Making a release current, going back to the one before it, restarting, and taking a host out."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Sequence

from ..core import audit, history, records, withdrawals
from ..core.common import HostError, run_to_the_end, say
from ..core.disk import delete, read_text, write_text
from ..core.drafts import FULL
from ..core.layout import Layout
from ..core.lease import flocked
from ..core.prefix import distrust, is_installed
from ..probe import logs, services
from ..trials.readiness import Unready
from . import firewall, lifecycle, removal, rotation
from .activate import Restart, Switch, drain
from .claim import holding

if TYPE_CHECKING:
    from ..protocol.releases import Health, History, Release, Secrets, Withdrawal


def _as_failure(error: Exception) -> HostError:
    if isinstance(error, OSError) and error.errno in FULL:
        return HostError(f"there is no room for {error.filename or 'its files'}: {error.strerror}", "Free some disk.")
    return error if isinstance(error, HostError) else HostError(f"{type(error).__name__}: {error}")


def _come_back(layout: Layout, release: Release, secrets: Secrets, covered: list[str]) -> None:
    try:
        switch = Switch(layout, release, history.health_or_default(layout, release), secrets)
        switch.stage(going_back=True)
        try:
            switch.run(covered, give_up_early=False)
        except HostError:
            if not switch.reloads:
                raise
            again = Restart(layout, release, list(switch.reloads))  # the bad files may have broken what reloads them
            again.stage(going_back=True)
            again.run(covered, give_up_early=False)
    except Exception as error:
        failure, seen = _as_failure(error), services.observe(layout)
        down = [one["name"] for one in release["services"] if one["name"] not in seen or not seen[one["name"]]["pid"]]
        state = f", and {', '.join(down)} {'are' if down[1:] else 'is'} down" if down else ""
        raise HostError(
            f"release {release['id']} does not come back either{state}: {failure.message}", failure.fix
        ) from None


def _try(layout: Layout, switch: Switch, covered: list[str], good: str | None, going_back: bool = False) -> None:
    """Switch. If the release does not come up, put the good one back, with the secrets that it had."""
    fallback = history.serving(layout, good) if good != switch.release["id"] else None
    stored = {
        name: {key: text for key in keys for text in [read_text(layout.secret(name, key))] if text}
        for name, keys in switch.secrets.items()
    }
    delete(layout.failure)
    try:
        switch.stage(going_back)
    except (HostError, OSError) as error:
        failure = _as_failure(error)
        raise HostError(f"{failure.message}. No service was touched", failure.fix) from None
    try:
        switch.run(covered, give_up_early=fallback is not None)
        return
    except Exception as error:  # whatever it is, the host must not stay half switched
        failure = _as_failure(error)
    with suppress(Exception):
        texts = logs.of_services(layout, failure.names if isinstance(failure, Unready) else [])
        write_text(layout.failure, records.FAILURE.text({"logs": texts}), 0o600)
    if fallback is None:
        raise failure
    say(f"error: {failure.message}\nrolling back to release {good}")
    _come_back(layout, fallback, stored, covered)
    raise HostError(f"release {switch.release['id']} did not come up. It is rolled back, and {good} answers again")


def switch(
    layout: Layout,
    release: Release,
    health: Health,
    secrets: Secrets,
    covered: list[str],
    deploy: str,
    lifted: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> None:
    """It ends on the host, with or without the control machine, in one release or the other.

    `lifted` has the withdrawn services that may start again. `settings` says what differs, for the record.
    """
    with holding(layout):
        run_to_the_end()
        before = history.read(layout)
        history.write(layout, before)
        forward = Switch(layout, release, health, secrets, lifted)
        with audit.recorded(layout, f"switch to release {release['id']}", [*forward.steps(), *settings]):
            _try(layout, forward, covered, before["good"])
        if before["good"] != release["id"]:
            # Going back to a release that only had the stack would take the services away.
            good = history.release(layout, before["good"])
            previous = good["id"] if good and (good["services"] or not release["services"]) else None
            history.write(layout, {"good": release["id"], "previous": previous, "deploy": deploy})
        try:
            removal.prune(layout)
        except (HostError, OSError) as error:
            say(f"old releases could not be deleted: {error}")
        firewall.refresh(layout)


def _way_back(layout: Layout) -> tuple[Release | None, bool]:
    """The release to go back to, and whether that only undoes a switch that did not end."""
    before = history.read(layout)
    unfinished = before["good"] not in (None, layout.current.resolve().name)
    return history.release(layout, before["good" if unfinished else "previous"]), unfinished


def files_on_the_way_back(layout: Layout, name: str) -> dict[str, str]:
    """By service, the file of that name that it would have after `go_back`."""
    release = _way_back(layout)[0]
    return {one["name"]: one["files"][name] for one in (release["services"] if release else []) if name in one["files"]}


def go_forward(layout: Layout, before: History, covered: list[str]) -> None:
    """Undo a `go_back`, with the history from before that."""
    with holding(layout):
        run_to_the_end()
        release = history.release(layout, before["good"])
        if release is None:
            raise HostError(f"release {before['good']} is gone", "Deploy again.")
        with audit.recorded(layout, f"undo the rollback, and return to release {release['id']}"):
            _come_back(layout, release, {}, covered)
        history.write(layout, before)


def _refuse_faulty(layout: Layout, release: Release, faulty: Sequence[str]) -> None:
    """A service that was moved off a GPU does not return to it while the fault lasts."""
    barred = set(faulty).difference(*(entry["gpus"] for entry in history.services(layout).values()))
    for service in release["services"]:
        for uuid in barred.intersection(service["gpus"]):
            message = f"{service['name']} would return to the faulty {uuid}. No service was touched"
            raise HostError(message, "Mend that GPU first, or change the inventory back but for its gpus, and deploy.")


def go_back(layout: Layout, covered: list[str], faulty: Sequence[str] = ()) -> None:
    """Secrets stay as they are, so that a key that was replaced does not return. `faulty` has GPUs' UUIDs."""
    with holding(layout):
        run_to_the_end()
        before, (release, unfinished) = history.read(layout), _way_back(layout)
        if release is None:
            raise HostError("it has no previous release")
        _refuse_faulty(layout, release, faulty)
        back = Switch(layout, release, history.health_or_default(layout, release), {})
        with audit.recorded(
            layout, f"roll back from release {layout.current.resolve().name} to {release['id']}", back.steps()
        ):
            _try(layout, back, covered, before["good"], going_back=True)
        if not unfinished:
            history.write(layout, {**before, "good": release["id"], "previous": None})
        say(f"release {release['id']} answers again")


def restart(layout: Layout, names: list[str], covered: list[str], lifted: Sequence[str] = ()) -> None:
    """Drain those services, start them again as they were deployed, and wait until they answer."""
    with flocked(layout):
        run_to_the_end()
        release = history.release(layout, layout.current.resolve().name)
        missing = ", ".join(sorted(set(names) - set(history.services(layout))))
        if release is None or missing:
            raise HostError(
                f"the current release cannot be read, or has no {missing}", "Run `invoke repair`, or deploy."
            )
        again = Restart(layout, release, names, gently=True, lifted=lifted)
        is_return = again.lifted == set(names)
        with audit.recorded(layout, f"put {', '.join(names)} back" if is_return else f"restart {', '.join(names)}"):
            _try(layout, again, covered, release["id"], going_back=True)


def failed_logs(layout: Layout) -> dict[str, str]:
    """Of the services that did not come up in the last switch, from before the rollback."""
    record = records.read(layout.failure, records.FAILURE)
    return record["logs"] if record else {}


def await_partners(layout: Layout, members: list[str]) -> None:
    """Before a switch along with other hosts: those services restart with theirs, and no old failure counts."""
    with flocked(layout):
        delete(layout.failure)
        lifecycle.outdate(layout, members)


def has_failed(layout: Layout) -> bool:
    """Whether the last switch has, even while it is still going back."""
    return layout.failure.exists()


def withdraw(layout: Layout) -> None:
    """Drain and stop the services, so that they stay down after a reboot too."""
    with flocked(layout), audit.recorded(layout, "drain and stop all services"):
        run_to_the_end()
        seen = services.observe(layout)
        rotation.take_out(layout, seen)
        drain(history.health_of(layout.current), [name for name in seen if seen[name]["pid"]])
        lifecycle.stop_all(layout)
        for name in seen:
            services.manager(layout, seen[name]["manager"]).disable(name)


def withdraw_replica(layout: Layout, name: str, reason: str, faulty: list[str]) -> None:
    """Take a service off its faulty GPUs. Stopped, it also leaves them free for a reset."""
    with flocked(layout), audit.recorded(layout, f"take {name} out of traffic", [reason]):
        run_to_the_end()
        seen, entry = services.observe(layout).get(name), history.services(layout).get(name)
        if seen is None or entry is None:
            raise HostError(f"{name} is not deployed", "Deploy the host.")
        # First, so that nothing puts it back if this step is cut short.
        record: Withdrawal = {"reason": reason, "gpus": faulty or entry["gpus"], "time": time.time()}
        withdrawals.write(layout, {**withdrawals.read(layout), name: record})
        rotation.take_out(layout, [name])
        drain(history.health_of(layout.current), [name] if seen["pid"] else [])
        say(f"stopping {name}: {reason}")
        lifecycle.keep_down(layout, name, seen["manager"])


def remove(layout: Layout) -> None:
    refusal = distrust(layout)
    if refusal:
        raise refusal
    if not is_installed(layout):  # then the folders there are someone else's
        return
    with flocked(layout):
        lifecycle.stop_all(layout)
        seen = services.observe(layout)
        for name in seen:
            services.manager(layout, seen[name]["manager"]).remove(name)
        firewall.remove(layout)
        removal.erase(layout, list(seen))
