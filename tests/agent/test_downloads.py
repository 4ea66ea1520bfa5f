import base64
import hashlib
import os

import pytest

from gpufleet.agent.actions import hubs, store
from gpufleet.agent.actions.sources import Sources, download_settings
from gpufleet.agent.core.common import HostError
from gpufleet.agent.scripts.hub import wanted
from tests.support import BIN, free_ports, http_server

CONTENT = b"a wheel"
WHEEL = {"name": "demo", "file": "demo-1+x.whl", "sha256": hashlib.sha256(CONTENT).hexdigest(), "size": len(CONTENT)}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    """Sources writes to the environment, and must not see this machine's indexes."""
    kept = {name: value for name, value in os.environ.items() if name not in download_settings(os.environ)}
    (tmp_path / "pip.conf").write_text("[global]\nindex-url =\nextra-index-url =\n")
    monkeypatch.setattr(os, "environ", kept | {"HOME": str(tmp_path), "PIP_CONFIG_FILE": str(tmp_path / "pip.conf")})
    monkeypatch.setattr(store, "ATTEMPTS", 2)


@pytest.fixture
def closed():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


def index(seen, content=CONTENT):
    def answer(request):
        seen.append((request.path, request.headers.get("Authorization")))
        page = b'<a href="../../files/demo-1%2Bx.whl#sha256=0">x</a>'
        return 200, page if request.path.endswith("/simple/demo/") else content

    return http_server(answer)


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"])
def test_the_users_index_and_its_login_are_used_and_a_file_is_fetched_once(tmp_path, closed, variable):
    seen = []
    with index(seen) as url:
        sources = Sources(closed, closed, {variable: url.replace("//", "//ada:p%40ss@") + "/simple"})
        for _ in range(2):
            store.download(tmp_path, [WHEEL], sources)
    assert store.path_in(tmp_path, WHEEL).read_bytes() == CONTENT
    login = f"Basic {base64.b64encode(b'ada:p@ss').decode()}"
    assert seen == [("/simple/demo/", login), ("/files/demo-1%2Bx.whl", login)]


def test_settings_files_are_read(tmp_path, closed):
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {closed}/pip\nextra-index-url =\n")
    (tmp_path / ".condarc").write_text(f"channel_alias: {closed}/conda/\n")
    (tmp_path / ".config/uv").mkdir(parents=True)
    (tmp_path / ".config/uv/uv.toml").write_text(f'[[index]]\nurl = "{closed}/uv"\n')
    sources = Sources(closed, closed, {})
    assert (sources.indexes, sources.channel) == ([f"{closed}/pip", f"{closed}/uv"], f"{closed}/conda/conda-forge")


def test_the_users_proxy_is_used(tmp_path, closed):
    seen = []
    with index(seen) as proxy:
        package = WHEEL | {"subdir": "noarch"}
        store.download(tmp_path, [package], Sources(closed, f"{closed}/forge", {"http_proxy": proxy, "no_proxy": ""}))
    assert seen == [(f"{closed}/forge/noarch/demo-1+x.whl", None)]


def test_a_file_with_another_checksum_is_refused(tmp_path, closed):
    with index([], b"a whale") as url, pytest.raises(HostError, match="checksum is not the lock's"):
        store.download(tmp_path / "files", [WHEEL], Sources(f"{url}/simple", closed, {}))
    assert not [path for path in (tmp_path / "files").rglob("*") if path.is_file()]


def test_no_network_points_to_the_bundle_and_hides_the_login(tmp_path, closed):
    with pytest.raises(HostError, match="invoke bundle") as caught:
        store.download(tmp_path, [WHEEL], Sources(closed.replace("//", "//ada:s3cret@"), closed, {}))
    assert "s3cret" not in str(caught.value)


def test_the_users_hub_gets_the_token_and_the_revision(tmp_path):
    seen = []

    def hub(request):
        seen.append((request.path, request.headers.get("Authorization")))
        return 403, {"error": "gated"}

    with http_server(hub) as url, pytest.raises(HostError, match="hub_token") as caught:
        sources = Sources(url, url, {"HF_ENDPOINT": url, "HF_TOKEN": "hf_s3cret"})
        hubs.fetch(hubs.Client(sources, BIN / "python", tmp_path), "org/model", "v2", None, tmp_path / "model")
    assert ("/api/models/org/model/revision/v2", "Bearer hf_s3cret") in seen
    assert "s3cret" not in str(caught.value)


def test_weights_are_fetched_in_one_format():
    others = ["tf_model.h5", "onnx/model.onnx", ".gitattributes"]
    assert wanted(["config.json", "model.safetensors", "pytorch_model.bin", *others]) == [
        "config.json",
        "model.safetensors",
    ]
    assert wanted(["config.json", "pytorch_model.bin", *others]) == ["config.json", "pytorch_model.bin"]
