"""validate's reports, a site's checks, and diagnose, as typed."""

import gzip
import json
import lzma
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, Workspace

LOG = "Loading the model\nRuntimeError: CUDA error: invalid device ordinal\n"


@pytest.fixture
def workspace(tmp_path):
    found = Workspace(tmp_path)
    found.write({"@local": {"managed": False, "device": "cpu", "mount": "/proc"}})
    return found


def outcomes(workspace, *options):
    findings = workspace.json("validate", "--only", "site", *options, status=None)["findings"]
    return {one["check"]: (one["status"], one["message"]) for one in findings}


def test_the_manuals_site_check_works(workspace):
    example = (ROOT / "docs/checks.md").read_text().partition("## Your own checks")[2].split("```")[1]
    (workspace.path / "checks/mounts.py").write_text(example.removeprefix("python"))
    assert outcomes(workspace)["site.mount"][0] == "pass"
    workspace.write({"@local": {"managed": False, "device": "cpu", "mount": "/absent"}})
    assert outcomes(workspace)["site.mount"] == ("fail", "/absent is not mounted")


def test_a_sites_command_that_hangs_or_check_that_raises_costs_only_itself(workspace):
    (workspace.path / "checks/site.py").write_text("""
from gpufleet.validation import check, ok
hangs = check("site.hangs", command="sleep 60", timeout=1)(lambda host, ran: ok("never"))
absent = check("site.absent", command=["no-such-program"])(lambda host, ran: ok("never"))
exits = check("site.exits")(lambda host: exit(3))
words = check("site.words", command=["sh", "-c", 'echo "$0"; exit 3', "$HOME; gpufleet-result:x"])
words = words(lambda host, ran: ok(f"{ran.status} {ran.output}"))
""")
    assert outcomes(workspace) == {
        "site.hangs": ("unknown", "its command: not finished after 1 s"),
        "site.absent": ("unknown", "cannot run no-such-program: No such file or directory"),
        "site.exits": ("unknown", "the check itself failed: SystemExit: 3"),
        "site.words": ("pass", "3 $HOME; gpufleet-result:x"),
    }


def test_each_report_is_alone_on_its_stream_or_in_its_file(workspace):
    words = ("invoke", "validate", "--only", "host.reachable", "--format")
    assert ElementTree.fromstring(workspace.run(*words, "junit").stdout.encode()).get("tests") == "1"
    assert workspace.run(*words, "html").stdout.lstrip().startswith("<!doctype html>")
    assert workspace.run(*words, "prometheus", "--output", "fleet.prom").stdout == ""
    assert "\ngpufleet_ok 1\n" in (workspace.path / "fleet.prom").read_text()


def test_fixes_come_with_a_reminder_of_an_inventory_that_is_not_the_default(workspace):
    (workspace.path / "checks/site.py").write_text("""
from gpufleet.validation import check, fail
stale = check("site.stale")(lambda host: fail("it is stale", fix="invoke deploy"))
""")
    (workspace.path / "my lab.py").write_text((workspace.path / "inventory/gpu.py").read_text())
    words = ("gpufleet", "validate", "--only", "site")
    assert "--inventory" not in workspace.run(*words, status=1).stderr
    assert "Add --inventory 'my lab.py' to" in workspace.run(*words, "--inventory", "my lab.py", status=1).stderr


def test_diagnose_takes_files_and_standard_input(workspace):
    (workspace.path / "a.log.gz").write_bytes(gzip.compress(LOG.encode()))
    (workspace.path / "fine.log").write_text("Loading the model\n")
    for words in (
        ("gpufleet", "diagnose", "fine.log", "a.log.gz"),
        ("invoke", "diagnose", "--file", "a.log.gz", "--file", "fine.log"),
    ):
        (cause,) = json.loads(workspace.run(*words, "--format", "json", status=1).stdout)["causes"]
        assert (cause["check"], cause["line"], cause["source"]) == ("gpu.ids", 2, "a.log.gz")
    assert "standard input, line 2: gpu.ids" in workspace.run("invoke", "diagnose", input=LOG, status=1).stdout
    assert "no known cause\n  next: " in workspace.run("gpufleet", "diagnose", "fine.log").stdout


@pytest.mark.parametrize("path", ["absent.log", "inventory", "a.log.xz"])
def test_a_log_that_cannot_be_read_is_bad_usage(workspace, path):
    (workspace.path / "a.log.xz").write_bytes(lzma.compress(LOG.encode()))
    assert workspace.run("gpufleet", "diagnose", path, status=2).stderr.startswith(f"gpufleet: cannot read {path}: ")
