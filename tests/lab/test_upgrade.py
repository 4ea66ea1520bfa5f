"""A host that the last release deployed, in the hands of this one."""

import pytest

from tests.lab.fleet import API_KEY, ECHO, ONE_THREAD, SMOLLM, write_echo_archive
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import BIN, ROOT, having, require, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

RELEASE = "046e669"
SERVING = {"fastchat.generate", "fastchat.registry", "torchserve.predict", "host.state", "host.firewall"}


def test_it_is_validated_upgraded_and_rolled_back(tmp_path, store):
    require(run("git", "cat-file", "-e", RELEASE, cwd=ROOT, status=None).returncode == 0, "a clone with its history")
    run("git", "archive", "--prefix=old/", "--output", tmp_path / "old.tar", RELEASE, cwd=ROOT)
    run("tar", "xf", "old.tar", cwd=tmp_path)
    old = {"PYTHONPATH": str(tmp_path / "old/src")}
    assert str(tmp_path) in run(BIN / "python", "-c", "import gpufleet; print(gpufleet.__file__)", env=old).stdout
    site = Operator(tmp_path / "workspace", old | {"KEY": API_KEY})
    write_echo_archive(site.workspace.path / "models/echo.mar", yaml="batchSize: 2")

    with lab(1) as (host,):
        entry = host.ssh_data() | {"device": "cpu", "bundle": str(store.bundle), "peer_firewall": True}
        entry |= {"fastchat_controller": {}, "fastchat_api": {"api_key": {"env": "KEY"}}}
        entry["fastchat_workers"] = [{"name": "w", **SMOLLM, "conv_template": "orca-2", "env": ONE_THREAD}]
        entry["torchserve"] = [{"name": "echo", "models": {"echo": ECHO}}]
        site.workspace.write({"h": entry})
        store.give_stack(host)
        site.invoke("deploy")
        released = host.sh("readlink /opt/gpufleet/current")

        def assert_serves():
            findings = site.validate()
            assert not having("fail", findings) | having("unknown", findings), findings
            assert {check for _, check in having("pass", findings)} >= SERVING

        del site.workspace.env["PYTHONPATH"]
        assert_serves()
        key = site.invoke("key").stdout
        entry["fastchat_api"]["env"] = {"NOTE": "new"}
        site.workspace.write({"h": entry})
        output = site.pyinfra("serve", "-y").text
        assert ("starting fastchat-api" in output, "installing" in output) == (True, False)
        site.assert_healthy()
        assert ("starting echo" in output, site.invoke("key").stdout) == (True, key)

        del entry["fastchat_api"]["env"]
        site.workspace.write({"h": entry})
        site.invoke("rollback")
        assert host.sh("readlink /opt/gpufleet/current") == released
        assert_serves()
        assert "left, as" not in site.pyinfra("remove", "-y").text
        assert host.sh("ls -A /opt; grep gpufleet /etc/passwd; :") == ""
