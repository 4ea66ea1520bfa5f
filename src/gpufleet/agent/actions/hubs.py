"""Asking a model's hub for its commit and its files: on a host, or on the control machine for a bundle."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, NamedTuple

from ..core.common import SYSTEM_PATH, HostError, mask_credentials, run_script
from ..core.disk import delete, sha256_file
from ..core.layout import MODELSCOPE
from ..scripts.hub import NoChoice, wanted
from . import modelscope
from .modelscope_download import download
from .sources import Sources

if TYPE_CHECKING:
    from ..protocol.stacks import Checksummed, HubAnswer, Manifest

DOWNLOAD_SECONDS = 12 * 3600
RESOLVE_SECONDS = 120


class Client(NamedTuple):
    sources: Sources
    python: str | Path | None
    """One with huggingface_hub. ModelScope needs none."""
    scratch: Path


def _no_choice(model: str, reason: object) -> HostError:
    return HostError(f"cannot download {model}: {reason}", "Correct `model`.")


def _ask_huggingface(client: Client, model: str, revision: str, folder: Path | None) -> HubAnswer:
    assert client.python
    given: Mapping[str, str] = client.sources.env
    token_file = Path(os.path.expanduser(given.get("HF_HOME", "~/.cache/huggingface"))) / "token"
    home = {"HF_TOKEN_PATH": given.get("HF_TOKEN_PATH", str(token_file)), "TMPDIR": str(client.scratch)}
    home["HF_HOME"] = str(folder / ".cache" if folder else client.scratch)
    env = {"PATH": SYSTEM_PATH, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONNOUSERSITE": "1", **given, **home}
    model, _, gguf = model.partition(":")
    arguments = {"model": model, "revision": revision, "folder": folder and str(folder), "gguf": gguf}
    token = env.pop("HF_TOKEN", "")
    env.pop(modelscope.TOKEN, None)
    options = {"env": env, "cwd": Path("/"), "stdin": token, "doing": f"downloading {model}" if folder else ""}
    result = run_script(client.python, "hub", arguments, DOWNLOAD_SECONDS if folder else RESOLVE_SECONDS, **options)
    if "no_choice" in result:
        raise _no_choice(model, result["no_choice"])
    if "error" in result:
        error = result["error"].replace(token, "***") if token else result["error"]
        raise HostError(
            mask_credentials(f"cannot download {model} at {revision}: {error}"),
            "Check `model`, `revision` and `model_source`. A gated model needs `hub_token`; a host without internet "
            "needs a `bundle`.",
        )
    return {"commit": result["commit"], "files": result["files"]}


def _on_modelscope(client: Client, model: str) -> modelscope.Repository | None:
    source, _, name = model.partition(":")[0].partition("/")
    is_theirs = source == MODELSCOPE and "/" in name
    return modelscope.Repository(name, client.sources.env, client.sources.opener.open) if is_theirs else None


def commit_of(client: Client, model: str, revision: str) -> str:
    repository = _on_modelscope(client, model)
    if repository:
        return repository.listing(revision).commit
    return _ask_huggingface(client, model, revision, None)["commit"]


def fetch(client: Client, model: str, revision: str, commit: str | None, folder: Path) -> Manifest:
    """Download a model into `folder`, resuming what is there, and return its manifest. `commit` pins the revision."""
    folder.mkdir(parents=True, exist_ok=True)
    repository = _on_modelscope(client, model)
    files: dict[str, Checksummed]
    if repository:
        listing = repository.listing(revision, commit)
        try:
            names = wanted(list(listing.files), model.partition(":")[2])
        except NoChoice as error:
            raise _no_choice(repository.name, error) from None
        commit, files = listing.commit, download(repository, listing, names, folder)
    else:
        answer = _ask_huggingface(client, model, commit or revision, folder)
        delete(folder / ".cache")
        commit, paths = answer["commit"], {name: folder / name for name in answer["files"]}
        files = {name: {"size": path.stat().st_size, "sha256": sha256_file(path)} for name, path in paths.items()}
    return {"model": model, "revision": revision, "commit": commit, "files": files}
