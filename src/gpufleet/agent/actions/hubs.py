"""Asking a model's hub for its commit and its files: on a host, or on the control machine for a bundle."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

from ..core.common import SYSTEM_PATH, HostError, mask_credentials, run_script
from ..core.disk import delete, digest_of, link_or_copy, sha256_file, text_or_empty
from ..core.layout import MODELSCOPE
from ..core.model_manifest import is_sound
from ..scripts.hub import NoChoice, wanted
from . import modelscope
from .cargo import DOWNLOAD_SECONDS
from .downloads import download
from .sources import Sources
from .store import absent_from, as_stored, path_in

if TYPE_CHECKING:
    from ..protocol.stacks import Checksummed, HubAnswer, Manifest, PlacedFile

RESOLVE_SECONDS = 120


class Client(NamedTuple):
    sources: Sources
    python: str | Path | None
    """One with huggingface_hub. ModelScope needs none."""
    scratch: Path


def _no_choice(model: str, reason: object) -> HostError:
    return HostError(f"cannot download {model}: {reason}", "Correct `model`.")


def _token(client: Client) -> str:
    given: Mapping[str, str] = client.sources.env
    token_file = given.get("HF_TOKEN_PATH", f"{given.get('HF_HOME', '~/.cache/huggingface')}/token")
    return (given.get("HF_TOKEN") or text_or_empty(token_file)).strip()


def _ask_huggingface(client: Client, model: str, revision: str, folder: Path | None) -> HubAnswer:
    assert client.python
    given, token = client.sources.env, _token(client)
    home = {"HF_TOKEN_PATH": os.devnull, "TMPDIR": str(client.scratch)}
    home["HF_HOME"] = str(folder / ".cache" if folder else client.scratch)
    env = {"PATH": SYSTEM_PATH, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONNOUSERSITE": "1", **given, **home}
    model, _, gguf = model.partition(":")
    arguments = {"model": model, "revision": revision, "folder": folder and str(folder), "gguf": gguf}
    env.pop("HF_TOKEN", None)
    env.pop(modelscope.TOKEN, None)
    options = {
        "env": env,
        "cwd": Path("/"),
        "stdin": token,
        "doing": f"asking the hub for the files of {model}" if folder else "",
    }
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
    return {"commit": result["commit"], "small": result["small"], "large": result["large"], "urls": result["urls"]}


def _on_modelscope(client: Client, model: str) -> modelscope.Repository | None:
    source, _, name = model.partition(":")[0].partition("/")
    is_theirs = source == MODELSCOPE and "/" in name
    return modelscope.Repository(name, client.sources.env, client.sources.opener.open) if is_theirs else None


def commit_of(client: Client, model: str, revision: str) -> str:
    repository = _on_modelscope(client, model)
    if repository:
        return repository.listing(revision).commit
    return _ask_huggingface(client, model, revision, None)["commit"]


class Offer(NamedTuple):
    """A model's files at one commit, and the way to their bytes."""

    manifest: Manifest
    opener: Callable[[str, str], Any]
    refusal: Callable[[str, str], HostError]

    def open(self, file: PlacedFile, span: str) -> Any:
        return self.opener(file["path"], span)

    def failure(self, file: PlacedFile, reason: str | None) -> HostError:
        if reason:
            fix = f"Run it again: the download resumes. Check the hub's address and {modelscope.CHECK_PROXY}"
            return self.refusal(f"{file['path']}: {reason}", fix)
        fix = "Run it again. If that fails too, a mirror or a proxy changes the file."
        return self.refusal(f"{file['path']}: its checksum is not the one that the hub lists", fix)


def _clients_folder(store: Path, model: str, revision: str) -> Path:
    return store / f".hub-{digest_of([model, revision])}"


def _of_huggingface(client: Client, model: str, revision: str, commit: str | None, store: Path) -> Offer:
    """Its client cannot resume a file, so it brings only the small ones, of which the hub tells no SHA-256."""
    folder = _clients_folder(store, model, revision)
    folder.mkdir(parents=True, exist_ok=True)
    answer = _ask_huggingface(client, model, commit or revision, folder)
    paths = {name: folder / name for name in answer["small"]}
    files: dict[str, Checksummed] = {
        name: {"size": path.stat().st_size, "sha256": sha256_file(path)} for name, path in paths.items()
    }
    manifest: Manifest = {"model": model, "revision": revision, "commit": answer["commit"], "files": files}
    for file in absent_from(store, as_stored(manifest)):
        link_or_copy(paths[file["path"]], path_in(store, file))
    files.update(answer["large"])
    return Offer(
        manifest,
        lambda path, span: client.sources.open(answer["urls"][path], span, _token(client)),
        lambda what, fix: HostError(f"cannot download {model} at {revision}: {what}", fix),
    )


def offer(client: Client, model: str, revision: str, commit: str | None, store: Path) -> Offer:
    """`commit` pins the revision."""
    repository = _on_modelscope(client, model)
    if not repository:
        return _of_huggingface(client, model, revision, commit, store)
    listing = repository.listing(revision, commit)
    try:
        listed = {name: listing.files[name] for name in wanted(list(listing.files), model.partition(":")[2])}
    except NoChoice as error:
        raise _no_choice(repository.name, error) from None
    files: dict[str, Checksummed] = {name: {"size": one.size, "sha256": one.sha256} for name, one in listed.items()}
    manifest: Manifest = {"model": model, "revision": revision, "commit": listing.commit, "files": files}
    return Offer(manifest, partial(repository.open, listing), repository.failure)


def require_sound(manifest: Manifest) -> None:
    for name, entry in manifest["files"].items():
        if not is_sound(name, entry["sha256"]):
            raise HostError(f"a file of {manifest['model']} is outside its folder, or has no checksum: {name}")


def fetch(offered: Offer, store: Path, files: Sequence[PlacedFile]) -> None:
    """Bring those of the model's files into the store."""
    manifest = offered.manifest
    download(store, files, offered, manifest["model"])
    delete(_clients_folder(store, manifest["model"], manifest["revision"]))
