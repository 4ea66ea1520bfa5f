"""Installing and restoring a hub model, through the real client."""

import getpass
import json
import os
import shutil
from contextlib import ExitStack

import pytest

from gpufleet.agent.actions import models
from gpufleet.agent.actions.claim import changing
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import write_record
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe.model_files import MANIFEST, inspect_model
from gpufleet.agent.trials import torchserve
from gpufleet.plan.health_record import health_of
from tests.fakes import plan_of, workers
from tests.hub import MODEL, Hub, commit_in
from tests.support import BIN, http_server, require, run

FIRST = "a" * 40
STRANGER = 54321


class Site:
    def __init__(self, folder, hub, url):
        self.hub, self.url = hub, url
        self.layout = Layout(str(folder / "prefix"), getpass.getuser(), str(folder / "models"))
        self.folder = self.layout.model(MODEL, "main")
        self.manifest = self.folder.parent / MANIFEST
        with changing(self.layout):
            python = self.layout.stacks / "s/bin/python"
            python.parent.mkdir(parents=True)
            python.write_text(f'#!/bin/sh\nexec {BIN}/python "$@"\n')
            python.chmod(0o755)

    def install(self, revision="main", **options):
        sources = {"index": self.url, "channel": self.url, "env": {"HF_ENDPOINT": self.url, "no_proxy": "*"}}
        models.install(self.layout, MODEL, revision, None, {"stack": "s", "sources": sources}, [], **options)
        return commit_in((self.layout.model(MODEL, revision) / "model.safetensors").read_bytes())

    def state(self):
        return inspect_model(self.layout, MODEL, "main", deep=True)

    def release(self):
        """As a switch leaves it."""
        plan = plan_of({"device": "cpu"} | workers({}), models={f"{MODEL}@main": self.state()})
        write_record(self.layout.releases / "r1/health.json", {"services": health_of(plan.services)})
        self.layout.current.symlink_to("releases/r1")


@pytest.fixture
def site(tmp_path):
    hub = Hub()
    with http_server(hub) as url:
        yield Site(tmp_path, hub, url)


@pytest.fixture
def root():
    require(os.geteuid() == 0, "root, to make another user's files")


SPOILERS = {
    "a file": lambda site: (site.folder / "config.json").unlink(),
    "the folder": lambda site: shutil.rmtree(site.layout.models),
    "no manifest": lambda site: site.manifest.unlink(),
    "an empty manifest": lambda site: site.manifest.write_text(""),
    "a manifest of another shape": lambda site: site.manifest.write_text('{"format": 1, "files": [1]}'),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_restore_fetches_the_recorded_commit(site, spoil):
    assert site.install() == FIRST
    site.release()
    site.hub.move()
    SPOILERS[spoil](site)
    state = site.state()
    assert (bool(state["fault"]), state["replace"], state["commit"]) == (True, True, FIRST)
    assert site.install() == FIRST
    assert (site.state()["fault"], site.hub.asked) == (None, ["main", FIRST])
    assert json.loads(site.manifest.read_text())["revision"] == "main"


def test_a_restore_keeps_the_users_files_and_another_revision_moves_on_purpose(site):
    site.install()
    site.hub.move()
    (site.folder / "notes.txt").write_text("mine")
    (site.folder / "docs/note.md").unlink()
    assert (site.install(), (site.folder / "notes.txt").read_text()) == (FIRST, "mine")
    with pytest.raises(HostError, match=f"is at commit {FIRST} on this host"):
        site.install(commit=site.hub.main)
    assert site.install(site.hub.main) == site.hub.main


def test_a_model_whose_commit_is_lost_is_not_moved(site):
    site.install()
    site.manifest.write_text("")
    site.hub.move()
    with pytest.raises(HostError, match="is no longer recorded"):
        site.install()
    assert site.install(commit=FIRST) == FIRST  # as a replica tells it


def test_a_folder_that_gpufleet_did_not_make_stays(site):
    site.folder.mkdir(parents=True)
    (site.folder / "model.safetensors").write_text("mine")
    assert site.state()["replace"] is False
    with pytest.raises(HostError, match="no record of making it"):
        site.install()
    assert (site.folder / "model.safetensors").read_text() == "mine"


def plant(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
    os.lchown(link, STRANGER, STRANGER)


@pytest.mark.parametrize("link", ["org--model", "org--model/main", "org--model/main/.lock"])
def test_another_users_links_in_a_shared_folder_are_not_followed(site, root, tmp_path, link):
    precious = tmp_path / "keep/model/data"
    precious.parent.mkdir(parents=True)
    precious.write_text("precious")
    site.layout.models.mkdir()
    site.layout.models.chmod(0o1777)
    plant(site.layout.models / link, precious if link.endswith(".lock") else tmp_path / "keep")
    run("chown", "-hR", STRANGER, site.layout.models / "org--model")
    with pytest.raises(HostError, match="nothing is written to"):
        site.install()
    assert (list((tmp_path / "keep").rglob("*")), precious.read_text()) == ([precious.parent, precious], "precious")


def test_a_model_that_another_user_planted_is_not_served(site, root):
    site.install()
    run("chown", "-R", STRANGER, site.folder.parent)
    assert site.state()["fault"].endswith("was made by another user")


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_fifo_in_a_models_folder_is_a_fault_and_no_hang(site, tmp_path, name):
    site.install()
    own = shutil.copytree(site.folder, tmp_path / "own")
    (own / name).unlink(missing_ok=True)
    os.mkfifo(own / name)
    assert "regular file" in inspect_model(site.layout, str(own), "main", deep=False)["fault"]


def test_an_archive_gets_no_file_that_the_folders_owner_may_not_read(root, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("secret")
    secret.chmod(0o600)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own").write_text("own")
    os.chown(tmp_path / "model", STRANGER, STRANGER)
    with ExitStack() as held:
        models._link_model(tmp_path / "model", tmp_path / "links", held)
        (tmp_path / "model/own").unlink()
        plant(tmp_path / "model/own", secret)
        assert run("cat", tmp_path / "links/own").stdout == "own"
        with pytest.raises(HostError, match="is not put in an archive"):
            models._link_model(tmp_path / "model", tmp_path / "again", held)


@pytest.mark.parametrize("kind", ["fifo", "link", "endless", "list"])
def test_torchserves_key_file_is_read_only_if_it_is_one(root, tmp_path, kind):
    key_file, secret, sent = tmp_path / "key_file.json", tmp_path / "secret", []
    secret.write_text(json.dumps({"management": {"key": "roots", "expiration time": "9999"}}))
    secret.chmod(0o600)
    {
        "fifo": lambda: os.mkfifo(key_file),
        "link": lambda: plant(key_file, secret),
        "endless": lambda: key_file.symlink_to("/dev/zero"),
        "list": lambda: key_file.write_text('["management"]'),
    }[kind]()
    with http_server(lambda request: sent.append(request.headers["Authorization"]) or (200, {})) as url:
        assert torchserve.key(url, str(key_file), "management", 5) == {"key": None}
    assert sent == [None]


def test_snapshots_are_not_listed_through_another_users_link(root, tmp_path):
    (tmp_path / "private").mkdir(mode=0o700)
    (tmp_path / "private/a.cfg").touch()
    assert torchserve.snapshots(str(tmp_path / "private"), 5) == {"files": ["a.cfg"]}
    plant(tmp_path / "config", tmp_path / "private")
    with pytest.raises(PermissionError):
        torchserve.snapshots(str(tmp_path / "config"), 5)
