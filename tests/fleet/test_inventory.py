import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.fleet.fleet import InventoryError
from gpufleet.fleet.host import HostSettings
from gpufleet.fleet.service_keys import BY_KEY
from gpufleet.services import KINDS
from gpufleet.settings import Invalid, Secret, parse_gpus
from tests.fakes import TORCHSERVE, WORKER, fleet_of
from tests.support import ROOT

CONTROLLER = {"fastchat_controller": {}}


def worker(**changes):
    return CONTROLLER | {"fastchat_workers": [WORKER | changes]}


def torchserve(**changes):
    return {"torchserve": [TORCHSERVE | changes]}


def only_mistake(hosts):
    with pytest.raises(InventoryError) as caught:
        fleet_of(hosts)
    (mistake,) = caught.value.mistakes
    assert mistake.fix
    return mistake


@pytest.mark.parametrize(
    ("data", "key", "words"),
    [
        ({"stak": "cu130"}, "stak", "Did you mean 'stack'"),
        ({"devcie": "cpu"}, "devcie", "'device'"),
        ({"Managed": False}, "Managed", "'managed'"),
        ({"fastchat_worker": [WORKER]}, "fastchat_worker", "'fastchat_workers'"),
        ({"torch_serve": []}, "torch_serve", "'torchserve'"),
        ({"hub_tokn": "hf_x"}, "hub_tokn", "'hub_token'"),
        ({"stack": "cu13"}, "stack", "Did you mean 'cu130'"),
        ({"device": "gpu"}, "device", "'cuda', 'cpu' or 'auto'"),
        ({"ignore_checks": ["host.dsik"]}, "ignore_checks", "'host.disk'"),
        ({"deepspeed_ops": ["fused_adma"]}, "deepspeed_ops", "'fused_adam'"),
        ({"device": "cpu", "deepspeed_ops": ["ragged_ops"]}, "deepspeed_ops", "for device 'cpu'"),
        ({"prefix": "/"}, "prefix", "absolute folder"),
        ({"prefix": "relative/path"}, "prefix", "absolute folder"),
        ({"prefix": "/opt/my fleet"}, "prefix", "no spaces"),
        ({"address": "http://ctl:80"}, "address", "no scheme or port"),
        ({"address": "0.0.0.0"}, "address", "nobody can call"),
        ({"mii": [WORKER | {"args": ["-x"]}]}, "mii[0].args", "no command line"),
        ({"mii": [WORKER | {"config": {"device_map": [0]}}]}, "mii[0].config.device_map", "gpufleet decides"),
        ({"mii": [WORKER | {"gpu_count": 3, "replicas": 2}]}, "mii[0].replicas", "cannot be divided"),
        ({"mii": [WORKER | {"grpc_port": 65535}]}, "mii[0].grpc_port", "65536"),
        ({"cuda_home": "cuda"}, "cuda_home", "not allowed"),
        ({"fastchat_controller": True}, "fastchat_controller", "one dict"),
        ({"torchserve": TORCHSERVE}, "torchserve", "a list of dicts"),
        ({"fastchat_workers": [WORKER]}, "fastchat_workers[0]", "no controller"),
        ({"fastchat_api": {}}, "fastchat_api", "no controller"),
        (CONTROLLER | {"fastchat_workers": [{"name": "w"}]}, "fastchat_workers[0].model", "missing"),
        (CONTROLLER | {"fastchat_api": {"listen": "0.0.0.0"}}, "fastchat_api.api_key", "needs a key"),
        (CONTROLLER | {"fastchat_api": {"args": ["--api-keys=x"]}}, "fastchat_api.args", "Use api_key"),
        (worker(modle="x"), "fastchat_workers[0].modle", "Did you mean 'model'"),
        (worker(name="a b"), "fastchat_workers[0].name", "letters"),
        (worker(name="w\n"), "fastchat_workers[0].name", "letters"),
        (worker(model="./here"), "fastchat_workers[0].model", "absolute folder"),
        (worker(model="/m", revision="v1"), "fastchat_workers[0].revision", "no revision"),
        (worker(gpus=3), "fastchat_workers[0].gpus", "an id or a count"),
        (worker(gpus=[0], gpu_count=1), "fastchat_workers[0].gpu_count", "beside gpus"),
        (worker(gpus=[0]) | {"device": "cpu"}, "fastchat_workers[0].gpus", '"device": "cpu"'),
        (worker(port=True), "fastchat_workers[0].port", "1024 to 65535"),
        (worker(port=21001), "fastchat_workers[0].port", "used twice, also by fastchat_controller.port"),
        (worker(args="--debug"), "fastchat_workers[0].args", "list"),
        (worker(args=["--ho", "0.0.0.0"]), "fastchat_workers[0].args", "--host"),
        (worker(env={"A B": "c"}), "fastchat_workers[0].env.A B", "letters"),
        (worker(env={"A": "\0"}), "fastchat_workers[0].env.A", "NUL"),
        (worker(env={"CUDA_VISIBLE_DEVICES": "1"}), "fastchat_workers[0].env.CUDA_VISIBLE_DEVICES", "Use gpus"),
        (worker(name="ts") | torchserve(), "torchserve[0].name", "used twice"),
        (torchserve(port=9000, metrics_port=9000), "torchserve[0].metrics_port", "used twice"),
        (torchserve(models={"m": {"handler": "image_clasifier"}}), "torchserve[0].models.m.handler", "Did you mean"),
        (torchserve(models={"m": {}}), "torchserve[0].models.m", "nothing to serve"),
        (torchserve(models={"m": {"archve": "m.mar"}}), "torchserve[0].models.m.archve", "'archive'"),
        (torchserve(models={"m": {"archive": "m.mar", "handler": "h.py"}}), "torchserve[0].models.m.handler", "Remove"),
        (
            torchserve(properties={"disable_token_authorization": True}),
            "torchserve[0].properties.disable_token_authorization",
            "gpufleet sets",
        ),
    ],
)
def test_a_mistake_names_host_key_and_fix(data, key, words):
    mistake = only_mistake({"gpu-01": data})
    assert (mistake.host, mistake.key) == ("gpu-01", key)
    assert words in str(mistake)


def test_the_users_own_keys_are_left_alone():
    own = {"rack": "b4", "slack": "#ops", "manager": "Ada", "users": ["ada"], "ip_address": "x", "ssh_user": "ops"}
    assert fleet_of({"h": own | {"devices": "cpu", "own_keys": ["devices"]}}).hosts["h"].settings.device == "cuda"


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(InventoryError) as caught:
        fleet_of({"a": {"stak": "auto"}, "b": {"stack": "nope"}})
    assert [mistake.host for mistake in caught.value.mistakes] == ["a", "b"]


@pytest.mark.parametrize("data", [{"hub_token": "s3cret"}, {"hub_token": ["s3cret"]}, {"fastchat_api": "s3cret"}])
def test_a_secret_in_the_wrong_place_is_not_echoed(data):
    assert "s3cret" not in str(only_mistake({"h": data}))


@pytest.mark.parametrize(
    ("name", "data"), [("@local", {}), ("ctl", {"address": "localhost"}), ("ctl", {"address": "::1"})]
)
def test_a_loopback_address_is_refused_only_if_another_host_needs_it(name, data):
    assert fleet_of({name: worker() | data})
    mistake = only_mistake({name: CONTROLLER | data, "far": {"fastchat_workers": [WORKER]}})
    assert (mistake.host, mistake.key) == (name, "address")
    assert "far must reach" in mistake.message


def test_among_several_controllers_a_worker_must_choose():
    hosts = {"a": CONTROLLER, "b": worker(), "c": {"fastchat_workers": [WORKER]}}
    assert "several controllers" in only_mistake(hosts).message
    fleet = fleet_of(hosts | {"c": {"fastchat_workers": [WORKER | {"controller": "a"}]}})
    assert [[upstream.host for upstream in fleet.services[name][0].upstreams] for name in "ab"] == [["c"], ["b"]]


def test_the_commented_example_is_a_valid_inventory():
    lines = (ROOT / "inventory/cluster.py").read_text().partition("# _shared")[2].splitlines()
    names = {}
    exec("_shared" + "\n".join(re.sub("^# ?", "", line) for line in lines), names)
    assert len(fleet_of(dict(names["front"][0] + names["nodes"][0])).hosts) == 5


UUID = "GPU-5133a100-0000-4000-8000-000000000001"


@pytest.mark.parametrize(
    ("value", "ids"), [([3, 4], [3, 4]), ("3, 4", [3, 4]), ("0,3-5", [0, 3, 4, 5]), (range(2), [0, 1]), (UUID, [UUID])]
)
def test_gpu_lists(value, ids):
    assert parse_gpus(value) == ids


@pytest.mark.parametrize("value", ["", "7-3", "1,1", "-1", "0-999", "a", [True], [1.5], "²"])
def test_bad_gpu_lists(value):
    with pytest.raises(Invalid):
        parse_gpus(value)


@pytest.mark.parametrize("content", [b"key", b"key\n", b"\xef\xbb\xbfkey\r\n", b"  key \n\n"])
def test_a_secret_file_as_editors_save_it(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert Secret(file="key").read(tmp_path) == "key"


@pytest.mark.parametrize("content", [b"", b"two words", "key".encode("utf-16")])
def test_a_secret_that_could_not_be_sent_is_refused(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(Invalid):
        Secret(file="key").read(tmp_path)


SERVICE_KEYS = sorted({"kind", *(key for kind in KINDS for key in kind.model_fields)})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("mii"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*SERVICE_KEYS, 1]), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(
        st.sampled_from(["serve", *HostSettings.model_fields, *BY_KEY]),
        VALUES,
        max_size=3,
    )
)
def test_any_data_gives_a_fleet_or_mistakes(data):
    with suppress(InventoryError):
        assert list(fleet_of({"h": data}).hosts) == ["h"]
