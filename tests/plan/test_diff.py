"""plan --diff, and what plan says of a deploy's own operations."""

import pytest

from gpufleet.cli.deploy_file import own_operations
from gpufleet.plan.diff import changed_settings, host_diff
from tests.fakes import TORCHSERVE, WORKER, FakeFleet
from tests.support import ROOT


def worker(manager, **changes):
    data = {"device": "cpu", "service_manager": manager, "fastchat_controller": {}}
    return data | {"fastchat_workers": [WORKER | changes]}


@pytest.mark.parametrize("manager", ["systemd", "supervisor"])
def test_each_changed_setting_is_a_line_and_no_secret_is_shown(manager):
    def env(word):
        return {
            "NOTE": word,
            "HF_TOKEN": f"a hush\n{word}",
            "DB": f"pg://ada:hush-{word}@db/x",
            "MY_AUTH": f"hush{word}",
        }

    fleet = FakeFleet({"h": worker(manager, env=env("old"))})
    assert list(host_diff(fleet.changes("h"))) == []
    fleet.hosts["h"] = worker(
        manager, env=env("new"), revision="v2", args=["--hub-token", "a,hush", "hush", "--db-pass=it's hush"]
    )
    fleet.snapshots["h"].services["w"].stale_secrets = ["api_key"]
    lines = list(host_diff(fleet.changes("h")))
    said, variable = "\n".join(lines), "Environment=" if manager == "systemd" else "export "
    assert {f"-{variable}NOTE=old", f"+{variable}NOTE=new", f"+{variable}HF_TOKEN=***", "+    --hub-token ***"} <= set(
        lines
    )
    assert "+    --model-path /opt/gpufleet/models/org--model/v2/model" in lines
    assert said.endswith("@ w: its secret api_key\n-***\n+***")
    assert "hush" not in said + "".join(changed_settings(fleet.changes("h")))
    assert "fastchat-controller" not in said and len(lines) < 30


def test_a_config_file_an_edit_and_a_removal_show():
    fleet = FakeFleet({"h": worker("systemd") | {"torchserve": [TORCHSERVE]}})
    fleet.snapshots["h"].services["ts"].files["config.properties"] += "edited=1\n"
    fleet.hosts["h"]["fastchat_workers"] = []
    lines = list(host_diff(fleet.changes("h")))
    assert {"@ ts: config.properties", "-edited=1", "@ w: it is removed"} <= set(lines)


def test_a_deploys_own_operations_are_named_and_the_built_in_ones_have_none(tmp_path):
    assert not [one for path in ROOT.glob("deploys/*.py") for one in own_operations(path)]
    (tmp_path / "serve.py").write_bytes(
        b"\xef\xbb\xbfimport os, site_steps\r\nfrom pyinfra import host, local\r\n"
        b"from pyinfra.operations import apt as a\r\n"
        b"from gpufleet.operations import install_stack\r\n"
        b"if host.data.get(os.getenv('x')):\r\n    a.packages(['x'])\r\n"
        b"install_stack()\r\nlocal.include('more.py')\r\nsite_steps.users()\r\nprint(len([]))\r\n"
    )
    assert own_operations(tmp_path / "serve.py") == [
        "a.packages (line 6)",
        "local.include (line 8)",
        "site_steps.users (line 9)",
    ]
