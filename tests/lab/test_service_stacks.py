"""Several stacks on one host. They are light ones, which install in seconds."""

import json

import pytest

from tests.lab.fleet import ONE_THREAD, SMOLLM
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.lab.small import small_host, write_small_stack
from tests.support import ROOT, having, require, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

LIGHT, PREFIX = "fastchat-light", "/opt/gpufleet"


class Site(Operator):
    """One host, with a controller and an API under `serve`."""

    def __init__(self, folder, host, bundle, **data):
        super().__init__(folder)
        self.host, self.entry = host, host.ssh_data() | {"bundle": str(bundle)} | data

    def want(self, **api):
        self.workspace.write(
            {"h": self.entry | {"serve": [{"kind": "fastchat_controller"}, {"kind": "fastchat_api"} | api]}}
        )

    def deploy(self, **api):
        self.want(**api)
        return self.pyinfra("serve", "-y").text

    def derive(self, name, *packages):
        """Write a lock with those packages of the tools stack beside the light stack's own."""
        lock, tools = (json.loads((ROOT / f"stacks/{one}.lock.json").read_text()) for one in (LIGHT, "tools"))
        lock["pypi"] += [package for package in tools["pypi"] if package["name"] in packages]
        (self.workspace.path / "stacks").mkdir(exist_ok=True)
        (self.workspace.path / f"stacks/{name}.lock.json").write_text(json.dumps(lock | {"automatic": False}))

    def running(self, words):
        """The pid of the process with those words in its command, and the name of its stack."""
        pid, program = self.host.sh(
            f"pid=$(pgrep -of '[/]stacks/.*{words}'); echo $pid; readlink /proc/$pid/exe"
        ).split()
        return pid, program.removeprefix(f"{PREFIX}/stacks/").partition("/")[0].rpartition("-")[0]

    def stacks(self):
        return sorted(name.rpartition("-")[0] for name in self.host.sh(f"ls {PREFIX}/stacks").split())


def test_each_service_has_its_own_stack(tmp_path):
    with lab(1) as (host,):
        site = Site(tmp_path, host, tmp_path / "bundle")
        site.want()
        assert f"lacks the stack {LIGHT}" in site.pyinfra("serve", "-y", status=1).text
        site.invoke("bundle")
        output = site.deploy()
        assert 100e6 < host.bytes_received() < 400e6
        assert ("building" in output, site.stacks()) == (False, [LIGHT])
        assert host.sh(f"find {PREFIX}/ -name torch -o -name '*gcc' -o -name 'java'; ls {PREFIX}/current").split() == [
            "health.json",
            "release.json",
            "services",
        ]
        site.assert_healthy()
        controller = site.running("controller --host")

        site.derive("second", "tqdm")
        site.deploy(stack="second")
        assert (site.running("controller --host"), site.running("api --host")[1]) == (controller, "second")
        api = site.running("api --host")

        host.sh(f"rm {PREFIX}/stacks/second-*/lib/python3.11/site-packages/tqdm/std.py")
        assert site.the_failure("h", "stack.packages")["message"].startswith("second-")
        site.invoke("repair", "--yes")
        assert (site.running("controller --host"), site.running("api --host") != api) == (controller, True)

        site.want()
        site.invoke("rollback")
        assert (site.running("controller --host"), site.running("api --host")[1]) == (controller, LIGHT)
        assert site.stacks() == [LIGHT, "second"]
        site.deploy(env={"NOTE": "new"})
        assert (site.running("controller --host"), site.stacks()) == (controller, [LIGHT])
        assert "left, as" not in site.pyinfra("remove", "-y").text


@pytest.mark.slow
def test_supervisord_moves_from_the_last_releases_stack_to_the_tools_stack(tmp_path):
    require(run("git", "cat-file", "-e", "046e669", cwd=ROOT, status=None).returncode == 0, "a clone with its history")
    run("git", "archive", "--prefix=old/", "--output", tmp_path / "old.tar", "046e669", cwd=ROOT)
    run("tar", "xf", "old.tar", cwd=tmp_path)
    with lab(1) as (host,):
        site = Site(tmp_path / "workspace", host, tmp_path / "bundle", service_manager="supervisor")
        write_small_stack(site.workspace.path)

        def classic(note):
            entry = small_host(host, tmp_path / "bundle", service_manager="supervisor", fastchat_controller={})
            site.workspace.write({"h": entry | {"fastchat_api": {"env": {"NOTE": note}}}})

        classic("old")
        site.workspace.env["PYTHONPATH"] = str(tmp_path / "old/src")
        site.invoke("bundle")
        site.pyinfra("serve", "-y")
        del site.workspace.env["PYTHONPATH"]

        # That bundle lacks the tools stack, so supervisord comes from the host's own.
        classic("new")
        site.pyinfra("serve", "-y")
        assert site.stacks() == ["small"]
        classic("old")
        site.invoke("rollback")

        site.want()
        site.invoke("bundle")
        site.deploy()
        assert (site.running("supervisord")[1], site.stacks()) == ("tools", [LIGHT, "small", "tools"])
        site.assert_healthy()

        # The old release has no tools, and starts a supervisord of its own.
        daemon = site.running("supervisord")[0]
        host.sh(f"kill {daemon}; while [ -e /proc/{daemon}/exe ]; do sleep 0.2; done")
        classic("old")
        site.invoke("rollback")
        assert site.running("supervisord")[1] == "small"


@pytest.mark.slow
def test_a_host_is_onboarded_with_a_light_api_before_a_worker_with_torch(tmp_path, store):
    with lab(1) as (host,):
        store.give_stack(host)
        site = Site(tmp_path, host, store.bundle)
        worker = {"kind": "fastchat_worker", "name": "w", **SMOLLM, "env": ONE_THREAD}
        services = [{"kind": "fastchat_controller"}, {"kind": "fastchat_api"}, worker]
        site.workspace.write({"h": site.entry | {"device": "cpu", "serve": services}})
        site.gather()
        assert "building" not in site.invoke("onboard", "h", timeout=1800).text
        assert [site.running(f"{part} --host")[1] for part in ("api", "worker")] == [LIGHT, "cu130"]
        passed = {check for _, check in having("pass", site.assert_healthy())}
        assert passed >= {"fastchat.generate", "extensions.abi", "toolkit.compiler"}
