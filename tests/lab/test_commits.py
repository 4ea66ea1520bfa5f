"""Hosts that download a model themselves, from a hub whose branch moves each time that it is asked."""

import pytest

from tests.hub import MODEL, Hub, commit_in
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.lab.small import small_host, write_small_stack
from tests.support import having, http_server

pytestmark = [pytest.mark.lab]

FIRST = "a" * 40
HOME = "/opt/gpufleet/models/org--model/main"
# The model is no real one, so nothing is started.
DEPLOY = """\
from gpufleet import operations

operations.refuse_unfit_host()
operations.install_stack()
operations.install_models()
"""


def test_replicas_get_one_commit_and_one_that_differs_is_named(tmp_path, bundle):
    site, hub = Operator(tmp_path), Hub(moving=True)
    # The hosts have no route out, so this brings the files of the tools stack into their caches.
    write_small_stack(tmp_path, more="ld_impl_linux-64 tk huggingface-hub hf-xet filelock fsspec packaging pyyaml tqdm")
    (tmp_path / "deploys/models.py").write_text(DEPLOY)

    def commit_on(host):
        return commit_in((host.opt / f"{HOME.removeprefix('/opt/')}/model/model.safetensors").read_bytes())

    with lab(3) as (a, b, c), http_server(hub, f"{a.address.rpartition('.')[0]}.1") as url:
        inventory = {name: small_host(host, bundle) for name, host in {"a": a, "b": b, "c": c}.items()}
        site.workspace.write(inventory)
        site.gather()
        site.pyinfra("stack", "-y")
        for entry in inventory.values():  # each under its own controller, so that they are not peers
            entry |= {"bundle": None, "download_env": {"HF_ENDPOINT": url, "no_proxy": "*"}}
            entry |= {"fastchat_controller": {}, "fastchat_workers": [{"name": "w", "model": MODEL}]}
        site.workspace.write(inventory)

        site.pyinfra("models", "-y", "--limit", "a", "--limit", "b")
        site.pyinfra("models", "-y", "--limit", "c")
        assert ([commit_on(host) for host in (a, b, c)], hub.asked.count("main")) == ([FIRST] * 3, 1)

        c.sh(f": > {HOME}/gpufleet-model.json")
        (finding,) = (one for one in site.validate("--limit", "c", "--only", "model.files") if one["status"] == "fail")
        assert finding["message"].endswith("gpufleet-model.json is damaged")
        site.pyinfra("models", "-y", "--limit", "c")
        assert not having("fail", site.validate("--only", "model.files,model.commit"))

        c.sh(f"sed -i s/{FIRST}/{'b' * 40}/ {HOME}/gpufleet-model.json")
        (finding,) = site.validate("--limit", "c", "--only", "model.commit")
        assert (finding["status"], finding["message"].endswith(f"but at {FIRST} on a, b")) == ("fail", True)
