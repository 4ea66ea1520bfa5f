"""Getting stacks, models and archives onto a host: by its own downloads, or from the control machine."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gevent.lock import Semaphore

from gpufleet.agent.actions import models, stack, store
from gpufleet.agent.actions.hubs import DOWNLOAD_SECONDS, RESOLVE_SECONDS
from gpufleet.agent.actions.models import as_stored
from gpufleet.agent.actions.sources import download_settings
from gpufleet.agent.core.common import PROGRESS_SECONDS, human_size
from gpufleet.agent.core.model_manifest import is_commit
from gpufleet.agent.protocol.stacks import HubClient, SourceSettings, StoredFile
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.changes import Changes
from gpufleet.settings import ModelRef
from gpufleet.stacks import origins
from gpufleet.stacks.lock import Lockfile
from gpufleet.transport.remote import Remote

VERIFY_SECONDS = 3600

_resolving: dict[ModelRef, Semaphore] = defaultdict(Semaphore)


def upload(remote: Remote, changes: Changes, files: Sequence[tuple[Path, StoredFile]]) -> None:
    """Send what the host lacks. It verifies every file, and keeps the good ones of an interrupted transfer."""
    layout, uid = changes.snapshot.layout, changes.snapshot.login_uid
    by_checksum = {file["sha256"]: (source, file) for source, file in files}
    described = [file for _, file in by_checksum.values()]
    lacking = [
        by_checksum[sha256]
        for sha256 in remote.call(store.expect, VERIFY_SECONDS)(layout=layout, files=described, uid=uid)
    ]
    total, sent, reported = sum(file["size"] for _, file in lacking), 0, time.monotonic()
    for source, file in lacking:
        remote.upload(source, layout.incoming / file["sha256"])
        sent += file["size"]
        if time.monotonic() - reported > PROGRESS_SECONDS:
            reported = time.monotonic()
            remote.host.log(f"uploaded {human_size(sent)} of {human_size(total)}")
    if lacking:
        remote.run(store.receive, VERIFY_SECONDS)(layout=layout, files=[file for _, file in lacking])


def sources_for(fleet: Fleet, remote: Remote) -> SourceSettings:
    """Return the settings for a host that downloads by itself."""
    # A remote host has its own settings. This machine's would be lost only to sudo.
    inherited = download_settings(os.environ) if remote.local else {}
    return origins.sources(inherited | fleet.download_env(fleet.hosts[remote.host.name]))


def send_packages(fleet: Fleet, remote: Remote, changes: Changes, lock: Lockfile) -> None:
    packages = [package.to_json() for package in lock.packages]
    if changes.bundle:
        upload(remote, changes, [(changes.bundle.path(package), package) for package in packages])
    else:
        remote.run(stack.fetch, DOWNLOAD_SECONDS)(changes.snapshot.layout, packages, sources_for(fleet, remote))


def _commit(remote: Remote, changes: Changes, ref: ModelRef, hub: HubClient | None) -> str | None:
    """The hub is asked once, by a host, since this machine may not reach it. The branch may move during a deploy."""
    pin = next(service.pins[ref] for service in changes.plan.services if ref in service.pins)
    with _resolving[ref]:
        if pin.commit is None and is_commit(ref.revision):
            pin.commit = ref.revision
        elif pin.commit is None and hub:
            resolve = remote.call(models.resolve, 2 * RESOLVE_SECONDS)
            pin.commit = resolve(changes.snapshot.layout, hub, ref.id, ref.revision)
    return pin.commit


def send_models(fleet: Fleet, remote: Remote, changes: Changes) -> None:
    layout, tools = changes.snapshot.layout, changes.hub_stack
    hub: HubClient | None = None
    if changes.models and not changes.bundle:
        hub = {"stack": tools.id if tools else None, "sources": sources_for(fleet, remote)}
    for ref in changes.models:
        commit = _commit(remote, changes, ref, hub)
        manifest = changes.bundle.manifest(ref) if changes.bundle else None
        if changes.bundle and manifest:
            upload(remote, changes, [(changes.bundle.path(file), file) for file in as_stored(manifest)])
        install = remote.run(models.install, DOWNLOAD_SECONDS)
        install(layout, ref.id, ref.revision, manifest, hub, changes.users_of(ref), commit)
    for archive in changes.archives:
        upload(remote, changes, [(part.source, part.to_json()) for part in archive.parts])
        users = changes.users_of(archive)
        # The archiver is that of a TorchServe that will load it.
        builder = next(service.stack.name for service in changes.plan.services if service.name in users)
        remote.run(models.install_archive, VERIFY_SECONDS)(layout, builder, archive.to_json(), users)
