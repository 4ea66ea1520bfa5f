"""gpufleet's steps beside a user's own operations, under the real pyinfra on @local. Nothing is installed."""

import getpass
import socket

import pytest

from tests.lab.small import write_small_stack
from tests.support import Workspace, free_ports, header

PRELUDE = """\
from pyinfra.operations import files, server
from gpufleet import operations
"""


class Site(Workspace):
    """Its worker's weights are yet to be put in place."""

    def __init__(self, folder):
        super().__init__(folder / "workspace")
        self.weights, self.source, self.mark = folder / "weights", folder / "source", folder / "mark"
        self.source.mkdir()
        (self.source / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
        (self.source / "model.safetensors").write_bytes(header(w=("F32", 1, 4)) + bytes(4))
        self.port, worker = free_ports(2)
        entry = {"device": "cpu", "prefix": str(folder / "prefix"), "user": getpass.getuser(), "stack": "tiny"}
        entry |= {"fastchat_controller": {"port": self.port}, "deepspeed_ops": []}
        entry["fastchat_workers"] = [{"name": "w", "model": str(self.weights), "port": worker}]
        write_small_stack(self.path, "tiny")
        self.write({"@local": entry})
        self.copy = f"server.shell('cp -r {self.source} {self.weights}')"
        self.touch = f"files.file('{self.mark}'"

    def deploy(self, *lines, options=("-y",), status=0):
        (self.path / "site.py").write_text(PRELUDE + "\n".join(lines))
        output = self.run("pyinfra", *options, "inventory/gpu.py", "site.py", status=status).text
        assert "Traceback" not in output
        return output


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_host_is_refused_before_any_operation_runs(site):
    output = site.deploy("operations.refuse_unfit_host()", site.copy, status=1)
    assert (f"{site.weights} is missing" in output, "Nothing was deployed" in output) == (True, True)
    assert not site.weights.exists()


def test_a_step_sees_what_an_earlier_operation_did(site):
    lines = (
        site.copy,
        "fit = operations.refuse_unfit_host(name='Is it fit?')",
        f"{site.touch}, _if=fit.did_not_change)",
    )
    assert "as the host is now, it would be refused" in site.deploy(*lines, options=["--dry"])
    assert not site.weights.exists()
    assert "Starting operation: Is it fit?" in site.deploy(*lines)
    assert site.mark.exists()


def test_it_also_sees_what_one_broke(site):
    site.source.rename(site.weights)
    lines = (f"files.directory('{site.weights}', present=False)", "operations.refuse_unfit_host()", f"{site.touch})")
    assert f"{site.weights} is missing" in site.deploy(*lines, status=1)
    assert not site.mark.exists()


@pytest.mark.parametrize(
    ("arguments", "status"), [("_if=lambda: False", 0), ("_if=lambda: True", 1), ("_ignore_errors=True", 0)]
)
def test_a_step_takes_pyinfras_arguments(site, arguments, status):
    site.deploy(f"operations.refuse_unfit_host({arguments})", f"{site.touch})", status=status)
    assert site.mark.exists() == (status == 0)


def test_a_switch_refuses_an_unfit_host_by_itself(site):
    site.source.rename(site.weights)
    with socket.create_server(("127.0.0.1", site.port)):
        assert f"needs port {site.port}" in site.deploy("operations.switch_release()", status=1)


def test_a_wait_names_the_services_that_are_not_deployed(site):
    assert "w is not deployed" in site.deploy("operations.wait_for_services()", status=1)


def test_no_step_runs_once_for_all(site):
    assert "take no _run_once" in site.deploy("operations.switch_release(_run_once=True)", status=2)
