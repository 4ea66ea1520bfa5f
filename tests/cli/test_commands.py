"""The commands as typed, against this machine and loopback servers."""

import json
import socket
import subprocess
import sys
from collections import Counter

import pytest

from gpufleet.cli.commands import COMMANDS
from tests.fakes import TORCHSERVE, WORKER
from tests.lab.gpus import DRIVER, build_driver
from tests.support import BIN, Workspace, free_ports, having, run


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")


@pytest.fixture
def local(workspace):
    ports = free_ports(2)
    host = {"device": "cpu", "prefix": str(workspace.path / "prefix"), "ignore_checks": ["host.disk"]}
    host |= {"fastchat_controller": {"port": ports[0]}, "fastchat_workers": [WORKER | {"port": ports[1]}]}
    workspace.write({"@local": host})
    return host


def refused(workspace, *words, **options):
    done = workspace.run(*words, status=2, **options)
    assert "Traceback" not in done.text
    assert done.stdout == ""
    return done.stderr


@pytest.mark.parametrize(
    "words", [("invoke", "validate"), ("gpufleet", "deploy"), ("pyinfra", "inventory/gpu.py", "deploys/serve.py")]
)
def test_a_bad_inventory_exits_2_before_any_connection(workspace, words):
    with socket.create_server(("127.0.0.1", 0)) as server:
        workspace.write({"h": {"ssh_hostname": "127.0.0.1", "ssh_port": server.getsockname()[1], "stak": "cu130"}})
        assert "h: stak: unknown key\n  fix: Did you mean 'stack'?" in refused(workspace, *words)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_burn_in_that_loads_nothing_says_so_and_fails_only_where_there_are_gpus(workspace, tmp_path):
    workspace.write({"@local": {"managed": False, "device": "cpu"}})
    words = ("invoke", "burn-in", "--only", "gpu.burn")
    assert "no GPU and no link was put under load" in workspace.run(*words).stderr
    build_driver(tmp_path)
    workspace.write({"@local": {"managed": False}})
    env = {"LD_LIBRARY_PATH": str(tmp_path), "SIMNVML_FILE": str(DRIVER / "machines/l40s-cloud.txt")}
    assert "not tested: the host has no torch" in workspace.run(*words, env=env, status=1).stdout


def test_without_config_py_the_deploy_still_refuses(workspace):
    (workspace.path / "config.py").unlink()
    workspace.write({"@local": {"stak": "cu130"}})
    assert "Did you mean 'stack'" in refused(workspace, "pyinfra", "-y", "inventory/gpu.py", "deploys/serve.py")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("invoke", "plan", "--inventory", "inventory/gpus.py"), "Did you mean 'inventory/gpu.py'"),
        (("invoke", "validate", "--limit", "@locl"), "Did you mean '@local'"),
        (("invoke", "deploy", "--limit", ""), "matches no host"),
        (("invoke", "validate", "--only", "host.dsk"), "Did you mean 'host.disk'"),
        (("invoke", "validate", "--timeout", "soon"), "not a whole number"),
        (("invoke", "validate", "--output", "no/such/file"), "does not exist"),
        (("invoke", "logs", "--service", "fastchat-controler"), "Did you mean 'fastchat-controller'"),
        (("invoke", "burn-in", "--minutes", "nan"), "neither 0 nor a number from 0.01 to 1440"),
        (("gpufleet", "onboard", "@local", "--minutes", "1441"), "neither 0 nor"),
        (("invoke", "burn-in", "--only", "host.disk"), "names no check of the burn-in"),
        (("invoke", "key"), "no such TorchServe"),
        (("invoke", "lock", "--stack", "cu13"), "Did you mean 'cu130'"),
        (("gpufleet", "validate", "--format", "xml"), "invalid choice"),
        (("gpufleet", "init", "."), "nothing was written"),
    ],
)
def test_bad_usage_exits_2(workspace, local, words, expected):
    assert expected in refused(workspace, *words)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("nodes = [\n(", "gpu.py, line 2"),
        ("\nnodes = [undefined]", "line 2: NameError"),
        ("nodes = []", "has no hosts"),
        ("nodes = ['@local']\nmore = [{'name': 'h'}]", 'Ignoring host group "more"'),
        ("nodes = [('@local', 5)]", "is no inventory"),
    ],
)
def test_a_file_that_is_no_inventory(workspace, source, expected):
    (workspace.path / "inventory/gpu.py").write_text(source)
    assert expected in refused(workspace, "gpufleet", "plan")


@pytest.mark.parametrize("command", ["demo", "down"])
def test_demo_and_down_need_this_machine_in_the_inventory(workspace, command):
    workspace.write({"h": {"ssh_hostname": "127.0.0.1", "ssh_port": free_ports(1)[0]}})
    assert "@local" in refused(workspace, "gpufleet", command)


def test_a_missing_secret_stops_the_deploy_before_any_change(workspace, local):
    workspace.write(
        {"@local": local | {"fastchat_api": {"port": free_ports(1)[0], "api_key": {"env": "NOT_SET_HERE"}}}}
    )
    assert "@local: fastchat_api.api_key: the environment variable NOT_SET_HERE" in refused(
        workspace, "invoke", "deploy"
    )
    assert not (workspace.path / "prefix").exists()


def test_a_bundle_that_was_never_made_is_a_warning_in_plan_and_stops_a_deploy(workspace, local):
    workspace.write({"@local": local | {"bundle": "bundle"}})
    assert "lacks org/model@main" in workspace.run("invoke", "plan").stdout
    workspace.run("invoke", "plan", "--strict", status=1)
    assert "Run `invoke bundle --stack cu130`" in workspace.run("invoke", "deploy", status=1).stderr
    assert not (workspace.path / "prefix").exists()


def test_plan_shows_settings_a_missing_token_and_that_the_deploy_has_more(workspace, local):
    workspace.write({"@local": local | {"hub_token": {"env": "NOT_SET_HERE"}}})
    with open(workspace.path / "deploys/serve.py", "a") as file:
        file.write("from pyinfra.operations import apt\napt.packages(['htop'])\n")
    said = workspace.run("invoke", "plan", "--diff", "--strict", status=1).stdout
    assert "WARN a deploy will stop here: hub_token: the environment variable NOT_SET_HERE" in said
    assert "    +    --model-path " in said
    assert "also has operations of your own, which this plan does not show: apt.packages (line 11)" in said


def test_plan_prints_one_json_document_and_takes_group_data(workspace, local):
    (workspace.path / "group_data").mkdir()
    (workspace.path / "group_data/nodes.py").write_text("print('noise')\ndeepspeed_ops = ['cpu_lion']")
    document = workspace.json("plan")
    host = document["hosts"]["@local"]
    assert (document["format"], host["stack"]) == (1, "cu130")
    assert [(one["name"], one["kind"], one["gpus"]) for one in host["services"]] == [
        ("fastchat-controller", "fastchat_controller", []),
        ("w", "fastchat_worker", []),
    ]
    assert all(one["command"] and one["env"] and one["files"] for one in host["services"])
    assert any("with cpu_lion" in step for step in host["changes"])


def test_looking_and_dry_runs_change_nothing(workspace, local):
    for task in ("deploy", "demo", "down", "restart", "bundle", "lock", "prune", "watch"):
        assert workspace.run("invoke", task, "--dry").stdout == f"would run: gpufleet {task}\n"
    workspace.run("pyinfra", "--dry", "inventory/gpu.py", "deploys/serve.py")
    assert "not deployed" in workspace.run("invoke", "status", status=1).stdout
    workspace.run("invoke", "validate", "--format", "json", "--output", "report.json", status=1)
    report = json.loads((workspace.path / "report.json").read_text())
    assert (report["format"], report["ok"]) == (1, False)
    assert having("fail", report["findings"]) == {("@local", "stack.packages")}
    assert {tuple(finding) for finding in report["findings"]} == {
        ("host", "check", "status", "message", "fix", "measurements")
    }
    assert not {"prefix", "bundle", "stacks"} & {path.name for path in workspace.path.iterdir()}


def test_an_unmanaged_host_is_examined_and_never_deployed_to(workspace):
    workspace.write({"@local": {"managed": False, "python": sys.executable, "prefix": str(workspace.path / "prefix")}})
    workspace.run("pyinfra", "-y", "inventory/gpu.py", "deploys/serve.py")
    assert not (workspace.path / "prefix").exists()
    assert ("@local", "stack.packages") in having("pass", workspace.json("validate", "--only", "stack")["findings"])
    workspace.write({"@local": {"managed": False, "python": "/no/python"}})
    assert "there is no program /no/python" in workspace.run("invoke", "validate", status=1).stdout


def test_invoke_has_every_command(workspace):
    tasks = json.loads(workspace.run("invoke", "--list", "--list-format", "json").stdout)["tasks"]
    assert {task["name"] for task in tasks} == {command.name for command in COMMANDS}


def test_help_loads_none_of_the_heavy_libraries():
    imports = run(BIN / "gpufleet", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "gpufleet.cli.main" in imports
    assert not [name for name in ("pyinfra", "pydantic", "rich") if name in imports]


def test_a_host_in_maintenance_may_be_switched_off(workspace):
    workspace.write({"off": {"ssh_hostname": "127.0.0.1", "ssh_port": free_ports(1)[0], "maintenance": True}})
    workspace.run("pyinfra", "-y", "inventory/gpu.py", "deploys/serve.py")
    assert "in maintenance" in workspace.run("invoke", "deploy", "--limit", "off").stdout


def test_pyinfra_with_nobody_to_ask_says_so(workspace, local):
    words = ("pyinfra", "inventory/gpu.py", "deploys/serve.py")
    assert "Add -y" in refused(workspace, *words, input=None, stdin=subprocess.DEVNULL)


def test_a_damaged_bundle_index_is_a_clear_error(workspace, local):
    workspace.write({"@local": local | {"bundle": "."}})
    (workspace.path / "bundle.json").write_text("{")
    assert "bundle.json is damaged" in refused(workspace, "invoke", "deploy")


def test_hosts_that_share_a_group_are_one_team(workspace):
    (workspace.path / "inventory/gpu.py").write_text(
        "a100 = ['a']\nnodes = ['a', 'b']\nrack = ['b', 'c']\nfront = ['d']"
    )
    script = "import pyinfra_cli; from gpufleet.cli.context import Context; "
    script += "print(*Context('inventory/gpu.py').collective_groups.values())"
    assert sorted(Counter(workspace.run("python", "-c", script).stdout.split()).values()) == [1, 3]


def test_a_hostfile_has_a_slot_for_each_gpu_and_names_the_free_ones(workspace, tmp_path):
    build_driver(tmp_path)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "SIMNVML_FILE": str(DRIVER / "a100x8.txt")}
    workspace.write({"@local": {"prefix": str(tmp_path / "prefix"), "torchserve": [TORCHSERVE | {"gpus": [7]}]}})
    lines = workspace.run("invoke", "hostfile", env=env).stdout.splitlines()
    assert lines == [
        "127.0.0.1 slots=8",
        "# Some GPUs are in use or unhealthy. For the others: --include 127.0.0.1:3,4,5,6",
    ]
    assert "no usable GPU" in workspace.run("invoke", "hostfile", env=env | {"SIMNVML_FILE": "absent"}, status=1).stderr


@pytest.mark.parametrize("name", ["serve.py", "site.py"])
def test_what_a_deploy_holds_decides_its_hosts_and_not_its_name(workspace, name):
    workspace.write({"@local": {"managed": False}})
    made, deploy = workspace.path / "made", workspace.path / name
    own = f"from pyinfra.operations import files\nfiles.directory({str(made)!r})\n"
    deploy.write_text(f"{own}from gpufleet.operations import install_stack as step\nstep()\n")
    assert "@local: left alone" in workspace.run("pyinfra", "-y", "inventory/gpu.py", name).stderr
    assert not made.exists()
    deploy.write_text(own)
    workspace.run("pyinfra", "-y", "inventory/gpu.py", name)
    assert made.exists()
