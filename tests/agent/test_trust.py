"""Root beside other users, who are real ones here."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gpufleet.agent.actions import claim, lifecycle, release
from gpufleet.agent.core import trust
from gpufleet.agent.core.common import OUTPUT_LIMIT, HostError, run
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe import logs, toolkits
from gpufleet.agent.probe import snapshot as probe
from gpufleet.agent.probe.runtime import run_as_service
from gpufleet.snapshot.host import Snapshot

NOBODY = "65534"


def program(path, text="id -u"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def give(path, user):
    for one in [path, *path.rglob("*")]:
        os.lchown(one, user.pw_uid, user.pw_gid)
    return path


def uid_of(path, **options):
    return run([path], 30, **options).strip()


def snapshot(deep=False, **settings):
    defaults = {"prefix": None, "user": None, "models_dir": None, "managed": False, "python": None, "local": True}
    return Snapshot.model_validate(probe.snapshot(defaults | settings, [], {}, [], {}, deep, 120, validating=True))


def test_a_program_runs_as_whoever_could_have_written_it(public, guest):
    theirs, ours = program(public / "theirs/bin/id"), program(public / "ours/id")
    os.chown(public / "theirs", guest.pw_uid, guest.pw_gid)
    assert (uid_of(theirs), uid_of(theirs, found=True), uid_of(theirs, found=True, user="root")) == (
        str(guest.pw_uid),
    ) * 3
    assert (uid_of(ours), uid_of(ours, found=True), uid_of(ours, found=True, user="bin")) == ("0", NOBODY, "2")
    (public / "link").symlink_to(theirs)
    assert uid_of(public / "link") == str(guest.pw_uid)


@pytest.mark.parametrize(
    ("mode", "group", "uid"), [(0o777, 0, NOBODY), (0o775, 1, NOBODY), (0o775, 0, "0"), (0o1777, 0, "0")]
)
def test_a_folder_that_many_can_write(public, mode, group, uid):
    path = program(public / "shared/id")
    os.chown(path.parent, 0, group)
    path.parent.chmod(mode)
    assert uid_of(path) == uid


def test_a_users_own_group_is_that_user(public, guest):
    path = program(public / "home/id")
    give(path.parent, guest).chmod(0o770)
    assert uid_of(path, found=True) == str(guest.pw_uid)


def test_what_is_roots_alone_and_closed_to_all_still_runs(public):
    path = program(public / "private/id")
    path.parent.chmod(0o700)
    assert uid_of(path, found=True) == "0"


def test_a_system_tool_is_not_taken_from_a_users_folder(public, guest):
    give(program(public / "bin/id", "echo planted").parent, guest)
    env = {"PATH": f"{public}/bin:/usr/bin:/bin"}
    assert (run(["id", "-u"], 30, env=env), run(["sh", "-c", "id -u"], 30, env=env)) == ("0\n", "0\n")


def test_another_users_program_gets_none_of_roots_secrets(public, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "marker")
    monkeypatch.setenv("CUDA_HOME", "/cuda")
    output = run([program(public / "env", "env")], 30, found=True, env={**os.environ, "ASKED": "for"})
    assert ("marker" in output, "CUDA_HOME=/cuda" in output, "ASKED=for" in output) == (False, True, True)


def test_a_programs_output_is_bounded():
    assert len(run(["head", "-c", str(2 * OUTPUT_LIMIT), "/dev/zero"], 60)) == OUTPUT_LIMIT


@pytest.fixture
def venv(public, guest):
    """A user's environment, in which Python and every tool note who ran them."""
    log = public / "ran-as"
    log.touch()
    log.chmod(0o666)
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", public / "venv"], check=True)
    site = next(public.glob("venv/lib/*/site-packages"))
    (site / "note.pth").write_text(f"import os; print('pth', os.getuid(), file=open('{log}', 'a'))\n")
    (site / "torch").mkdir()
    (site / "torch/version.py").write_text("__version__ = '2.0.1'\ncuda = '11.7'\n")
    for tool in ("nvcc", "c++", "gcc"):
        program(public / "venv/bin" / tool, f"echo {tool} $(id -u) >>{log}; echo 'release 11.7'")
    give(public / "venv", guest)
    return str(public / "venv/bin/python"), lambda: set(log.read_text().splitlines())


@pytest.mark.parametrize("user", [None, "root", "daemon", "not-on-this-host"])
def test_an_examined_environment_never_runs_as_root(venv, guest, user):
    python, notes = venv
    found = snapshot(deep=True, python=python, user=user)
    assert (found.environment.torch.version, found.environment.toolkit.version) == ("2.0.1", "11.7")
    assert notes() == {f"{tool} {guest.pw_uid}" for tool in ("pth", "nvcc", "c++", "gcc")}


def test_a_deep_trial_says_who_ran_it(venv):
    runtime = {"python": venv[0], "stack": None, "cuda_home": None, "user": "root"}
    assert run_as_service(runtime, "prove", {"imports": [], "ops": []}, 60, {})["user"] == "daemon"


def test_files_that_never_end_do_not_blind_the_look_at_an_environment(venv, public):
    site = next(public.glob("venv/lib/*/site-packages"))
    (site / "deepspeed/ops/op_builder").mkdir(parents=True)
    for name in ("deepspeed/ops/op_builder/builder.py", "deepspeed/op.so"):
        os.mkfifo(site / name)
    os.truncate(site / "torch/version.py", 1 << 40)
    assert snapshot(python=venv[0]).environment.torch.version == "2.0.1"


def test_root_builds_with_no_toolkit_that_another_user_can_write(public, guest):
    program(public / "cuda/bin/nvcc", "echo release 11.8")
    program(public / "cuda/include/cuda_runtime.h")
    assert [one["version"] for one in toolkits.on_host(str(public / "cuda"))] == ["11.8"]
    give(public / "cuda/include", guest)
    assert toolkits.on_host(str(public / "cuda")) == []


def test_only_regular_files_are_read_and_only_so_far(public):
    os.mkfifo(public / "fifo")
    (public / "device").symlink_to("/dev/zero")
    (public / "long").write_text("abcdef")
    for name in ("fifo", "device", "."):
        with pytest.raises(OSError, match="Not a regular file"):
            trust.read(public / name, 10)
    assert trust.read(public / "long", 3) == b"abc"


def test_a_users_link_leads_only_to_what_that_user_may_read(public, guest):
    home, private = public / "home", public / "private"
    for path in (home / "blobs/own", private / "open", public / "closed", public / "open"):
        program(path, "text")
    private.chmod(0o700)
    (public / "closed").chmod(0o600)
    links = {"own": "blobs/own", "open": "../open", "closed": public / "closed", "folder": private}
    for name, target in links.items():
        (home / name).symlink_to(target)
    give(home, guest)
    assert [bool(trust.text(home / name)) for name in ("own", "open", "closed", "folder/open")] == [
        True,
        True,
        False,
        False,
    ]


def test_a_process_cannot_pass_a_file_of_roots_off_as_its_log(public, guest):
    (public / "log").write_text("a secret")
    with (
        open(public / "log") as log,
        subprocess.Popen(["sleep", "60"], stderr=log, user=guest.pw_uid, group=1) as process,
    ):
        try:
            assert logs._of_process(process.pid) == "a secret"
            (public / "log").chmod(0o600)
            assert "a secret" not in (logs._of_process(process.pid) or "")
        finally:
            process.kill()


def test_nothing_is_written_through_a_users_link_or_into_their_folder(public, guest):
    shared = public / "shared"
    (shared / "theirs").mkdir(parents=True)
    (shared / "link").symlink_to(public)
    give(shared, guest).chmod(0o1777)
    for path in (shared / "link/new", shared / "theirs"):
        with pytest.raises(HostError, match="nothing is written"), trust.own_folder(path):
            pass
    with trust.own_folder(shared / "ours/main") as folder:
        (shared / "ours").rename(shared / "moved")
        (folder / "file").touch()
    assert ((shared / "moved/main/file").exists(), (public / "new").exists()) == (True, False)


@pytest.mark.parametrize("planted", [".", "gpufleet.json", "stacks", ".."])
def test_a_prefix_that_another_user_could_have_made_is_refused(public, guest, planted):
    layout = Layout(str(public / "above/prefix"), "root")
    layout.stacks.mkdir(parents=True)
    layout.marker.write_text('{"format": 1, "created_users": ["no-such-victim"]}')
    os.chown(layout.prefix / planted, guest.pw_uid, guest.pw_gid)
    for change in (release.remove, claim.reserve):
        with pytest.raises(HostError, match="cannot be trusted, since daemon owns"):
            change(layout)
    found = snapshot(prefix=str(layout.prefix), managed=True)
    assert ("cannot be trusted" in found.state.refusal[0], found.installed) == (True, False)


def test_a_stack_inherits_no_group_from_above(public):
    os.chown(public, 0, 1)
    public.chmod(0o2755)
    layout = Layout(str(public / "prefix"), "root")
    with claim.changing(layout):
        assert {program(folder / "new/python").stat().st_gid for folder in (layout.stacks, layout.scratch)} == {0}


def test_a_new_user_is_given_only_the_old_ones_files(public, guest):
    work = give(program(public / "work/deep/file").parents[1], guest)
    roots = program(public / "roots")
    os.link(roots, work / "hard")
    (work / "soft").symlink_to(public)
    lifecycle._hand_over(work, (2, 2))
    assert [path.stat().st_uid for path in (work, work / "deep/file", roots, public)] == [2, 2, 0, 0]


def test_a_stranger_with_our_variable_is_not_our_service(public):
    found = snapshot(prefix=str(public), managed=True, user="bin")
    env = {"GPUFLEET_SERVICE": f"{public}/var/api"}
    listeners = [{"address": "127.0.0.1", "port": 8000, "uid": uid, "env": env} for uid in (2, 1)]
    found = Snapshot.model_validate(found.model_dump() | {"listeners": listeners})
    assert list(map(found.is_ours, found.listeners)) == [True, False]


def test_the_program_of_a_users_process_runs_as_that_user(public, guest):
    shutil.copy("/bin/dash", public / "dash")
    with subprocess.Popen([public / "dash"], stdin=subprocess.PIPE, user=guest.pw_uid, group=guest.pw_gid) as process:
        assert run([Path(f"/proc/{process.pid}/exe"), "-c", "id -u"], 30) == f"{guest.pw_uid}\n"
