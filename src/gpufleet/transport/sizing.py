"""The sizes of models that hosts do not have yet, from the bundle or the hub: a few small reads for each model."""

import urllib.request
from collections.abc import Mapping
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any

import gevent
from gevent.pool import Pool

from gpufleet.agent.actions.models import as_stored
from gpufleet.agent.core.common import mask_credentials
from gpufleet.agent.probe import model_size
from gpufleet.agent.protocol import readings
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import Fleet, InventoryError
from gpufleet.fleet.host import FleetHost
from gpufleet.settings import ModelRef, in_workspace
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.bundle import Bundle

HUB_SECONDS = 20


@cache
def _in_bundle(folder: Path, model: ModelRef) -> ModelSize:
    bundle = Bundle(folder)
    try:
        manifest = bundle.manifest(model)
        if manifest is None:
            return ModelSize(error="the bundle lacks it")
        return ModelSize(**model_size.of_files({file["path"]: bundle.path(file) for file in as_stored(manifest)}))
    except (OSError, UsageError):  # a deploy reports what is wrong with it
        return ModelSize(error="the bundle is damaged")


def _ask_hub(model: ModelRef, endpoint: str | None, token: str | None) -> readings.ModelSize:
    from huggingface_hub import HfApi, get_token, hf_hub_url

    # This machine's own token is for this machine's own hub.
    token = token or (None if endpoint else get_token())
    info = HfApi(endpoint).model_info(model.model, revision=model.revision, files_metadata=True, token=token or False)

    def read(name: str, count: int) -> bytes:
        url = hf_hub_url(model.model, name, revision=info.sha, endpoint=endpoint)
        request = urllib.request.Request(url, headers={"Range": f"bytes=0-{count - 1}"})
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=HUB_SECONDS) as response:
            return bytes(response.read(count))

    def at_once(work: Any, names: list[str]) -> list[Any]:
        def attempt(name: str) -> Any:
            try:
                return work(name)
            except (
                OSError,
                HTTPException,
                ValueError,
                AttributeError,
            ) as error:  # raised below, where gevent does not print it
                return error

        results: list[Any] = Pool(8).map(attempt, names)
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
        return results

    return model_size.measure({file.rfilename: file.size for file in info.siblings or []}, read, at_once)


def _on_hub(model: ModelRef, endpoint: str | None, token: str | None) -> ModelSize:
    try:
        with gevent.Timeout(HUB_SECONDS, TimeoutError(f"no answer within {HUB_SECONDS} s")):
            return ModelSize(**_ask_hub(model, endpoint, token))
    except Exception as error:  # huggingface_hub's errors differ with its version and its HTTP library
        reason = mask_credentials(" ".join(str(error).split())[:200])
        return ModelSize(error=f"the hub did not tell: {type(error).__name__}: {reason}")


def _access(fleet: Fleet, host: FleetHost) -> tuple[str | None, str | None]:
    try:
        env = fleet.download_env(host)
    except InventoryError:  # only a deploy needs the secrets
        return None, None
    return env.get("HF_ENDPOINT", "").rstrip("/") or None, env.get("HF_TOKEN")


def _as_pinned(model: ModelRef, snapshots: list[Snapshot]) -> ModelRef:
    states = (snapshot.models.get(model.label) for snapshot in snapshots)
    return ModelRef(model.model, next((state.commit for state in states if state and state.commit), model.revision))


def learn_sizes(fleet: Fleet, snapshots: Mapping[str, Snapshot], replicas: Mapping[str, Snapshot]) -> None:
    """Fill in the snapshots. What cannot be learnt has `error`. `replicas` tell the commits.

    The hub is asked only for hosts with GPUs, so a fleet of CPUs needs no way to it from the control machine.
    """
    asked: dict[tuple[Any, ...], Any] = {}
    waiting = []
    for name, snapshot in snapshots.items():
        host = fleet.hosts[name]
        if not host.deployed:
            continue
        has_gpus = host.settings.device != "cpu" and snapshot.driver.working_gpus
        for model in {model for spec in host.services.values() for model in spec.model_refs()}:
            state = snapshot.models.get(model.label)
            if state and state.replace and host.settings.bundle:
                state.size = _in_bundle(in_workspace(fleet.workspace, host.settings.bundle), model)
            elif state and state.replace and has_gpus:
                key = (_as_pinned(model, [snapshot, *replicas.values()]), *_access(fleet, host))
                if key not in asked:
                    asked[key] = gevent.spawn(_on_hub, *key)
                waiting.append((state, asked[key]))
    for state, job in waiting:
        state.size = job.get()
