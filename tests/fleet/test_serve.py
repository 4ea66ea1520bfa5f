"""The `serve` key, and other keys that look like services."""

import json

import pytest

from gpufleet.ansible import load
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import InventoryError
from gpufleet.plan.mistaken_keys import mistaken_keys
from gpufleet.plan.refusals import refusals
from gpufleet.services import KINDS
from tests.fakes import TORCHSERVE, WORKER, FakeFleet, fleet_of
from tests.support import Workspace

CONTROLLER = {"kind": "fastchat_controller"}
API = {"kind": "fastchat_api"}
VLLM = {"kind": "vllm", "name": "chat", "model": "Qwen/Qwen3-32B"}
UNKNOWN = VLLM | {"kind": "tgi"}


def worker(name="w", **changes):
    return {"kind": "fastchat_worker", **WORKER, "name": name, **changes}


def host_of(data):
    return fleet_of({"h": data}).hosts["h"]


def warnings(data, removals=()):
    return [(f"{one.message}\n{one.fix}", stops) for one, stops in mistaken_keys(host_of(data), removals)]


def test_every_kind_can_be_under_serve_and_starts_in_its_turn():
    entries = [
        {"kind": "gateway", "port": 7000},
        {"kind": "llamacpp", "name": "l", "model": "/m.gguf"},
        VLLM,
        {"kind": "mii", **WORKER, "name": "m"},
        {"kind": "torchserve", **TORCHSERVE},
        worker(),
    ]
    host = host_of({"serve": [*entries, {"kind": "fastchat_web"}, API, CONTROLLER]})
    assert [type(spec) for spec in host.services.values()] == KINDS
    assert list(host.services) == [f"serve[{index}]" for index in reversed(range(len(KINDS)))]


def test_serve_mixes_with_the_keys_of_kinds():
    host = host_of({"serve": (worker("new"), CONTROLLER), "fastchat_workers": [WORKER], "fastchat_api": {}})
    assert list(host.services) == ["serve[1]", "fastchat_api", "fastchat_workers[0]", "serve[0]"]


@pytest.mark.parametrize(
    ("data", "key", "words"),
    [
        ({"serve": [UNKNOWN]}, "serve[0].kind", "Choose from: fastchat_api, fastchat_controller"),
        ({"serve": [{"kind": "website"}]}, "serve[0].kind", 'add "own_keys": ["serve"]'),
        ({"serve": [worker(kind="fastchat_workers")]}, "serve[0].kind", "Did you mean 'fastchat_worker'?"),
        ({"serve": [{"kind": ["mii"]}]}, "serve[0].kind", "list is not allowed"),
        ({"serve": [CONTROLLER, WORKER]}, "serve[1].kind", "has no kind"),
        ({"serve": [CONTROLLER, "fastchat_api"]}, "serve[1]", "Give a dict"),
        ({"serve": [CONTROLLER, worker(modle="x")]}, "serve[1].modle", "Did you mean 'model'?"),
        ({"serve": [CONTROLLER | {"gpus": [0]}]}, "serve[0].gpus", "unknown key"),
        ({"serve": [worker()]}, "serve[0]", "no controller"),
        ({"serve": [CONTROLLER, worker(port=21001)]}, "serve[1].port", "also by serve[0].port"),
        ({"serve": [CONTROLLER, worker()], "fastchat_workers": [WORKER]}, "serve[1].name", "by fastchat_workers[0]"),
        ({"serve": [CONTROLLER], "fastchat_controller": {}}, "serve[0]", "already, in fastchat_controller"),
        ({"serve": [CONTROLLER, CONTROLLER | {"name": "b", "port": 2000}]}, "serve[1]", "already, in serve[0]"),
        ({"fastchat_controller": CONTROLLER}, "fastchat_controller.kind", "unknown key"),
    ],
)
def test_a_mistake_inside_serve_is_an_error(data, key, words):
    with pytest.raises(InventoryError) as caught:
        host_of(data)
    (mistake,) = caught.value.mistakes
    assert mistake.key == key
    assert words in str(mistake)


@pytest.mark.parametrize(
    "data",
    [
        *({"serve": value} for value in (None, True, "static", [], ["http"], {"port": 80}, [{"path": "/"}])),
        {"serve": [CONTROLLER, VLLM], "own_keys": ["serve"]},
        {"server": {"port": 80}, "servers": [{"name": "ntp"}], "gateway": "10.0.0.1", "gpu": {"model": "A100"}},
        {"volumes": [{"kind": "nfs", "name": "home"}]},
    ],
)
def test_the_users_own_data_is_left_alone(data):
    host = host_of(data)
    assert (host.services, host.has_host_stack, warnings(data, ["w"])) == ({}, True, [])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"serve": [CONTROLLER]}, False),
        ({"serve": [CONTROLLER], "fastchat_workers": [], "fastchat_api": None}, False),
        ({"serve": [CONTROLLER], "stack": "auto"}, True),
        ({"serve": [CONTROLLER], "fastchat_api": {}}, True),
        ({"fastchat_controller": {}}, True),
    ],
)
def test_which_hosts_get_a_stack_of_their_own(data, expected):
    assert host_of(data).has_host_stack is expected


@pytest.mark.parametrize(
    ("key", "value", "name", "words"),
    [
        ("fastchat_model_workers", [WORKER], "w", "Did you mean 'fastchat_workers'?"),
        ("vllm", [{"name": "chat", "model": "chat"}], "chat", "Did you mean 'serve'?"),
        ("serves", [VLLM], "chat", "Did you mean 'serve'?"),
        ("server", [{"kind": "gateway", "name": "edge"}], "edge", "Did you mean 'serve'?"),
        ("services", [CONTROLLER, "more"], "fastchat-controller", "Did you mean 'serve'?"),
        ("gpufleet_serve", [API], "fastchat-api", "Did you mean 'serve'?"),
        ("serve", [WORKER], "any", 'Make it a list of dicts, each with a "kind"'),
        ("serve", [{"kind": "site"}, {"path": "/"}], "any", "Make it a list"),
        ("serve", CONTROLLER, "any", "Make it a list"),
        ("serve", ["fastchat_controller", "fastchat_api"], "any", "Make it a list"),
        ("serve", {"fastchat_controller": {}}, "any", "Make it a list"),
        ("serve", [{"type": "fastchat_controller"}], "any", "Make it a list"),
        ("serve", str([CONTROLLER]), "any", "write it as JSON"),
    ],
)
def test_a_key_that_looks_like_services_is_named_and_removes_none(key, value, name, words):
    ((text, stops),) = warnings({key: value})
    assert (text.startswith(f"{key} looks like services"), words in text, stops) == (True, True, False)
    ((text, stops),) = warnings({key: value}, [name])
    assert (f"{name} would be removed" in text, stops) == (True, True)
    assert warnings({key: value, "own_keys": [key]}, [name]) == []


def test_a_hub_id_looks_like_a_service_but_stops_no_other_removal():
    assert [stops for _, stops in warnings({"vllm": [{"model": "Qwen/Qwen3-32B"}]}, ["w"])] == [False]


def test_moving_services_under_serve_keeps_their_names_and_ports():
    base = {"device": "cpu", "stack": "auto"}
    workers = [WORKER | {"name": name} for name in "abc"]
    fake = FakeFleet({"h": base | {"fastchat_controller": {}, "fastchat_workers": workers}})
    before = {one.name: one.ports for one in fake.plan()["h"].services}
    fake.hosts["h"] = base | {"fastchat_workers": workers[1:2], "serve": [worker("c"), worker("a"), CONTROLLER]}
    assert {one.name: one.ports for one in fake.plan()["h"].services} == before
    changes = fake.changes("h")
    assert list(changes.starts) == ["fastchat-controller"]  # which moves to the light stack
    assert not (changes.removals or refusals(changes))


def test_validate_warns_of_such_a_key_and_names_it_as_the_cause_of_a_removal():
    fake = FakeFleet({"h": {"device": "cpu", "fastchat_controller": {}, "fastchat_workers": [WORKER]}})
    fake.hosts["h"]["fastchat_model_workers"] = [WORKER]
    assert "fastchat_model_workers looks like services" in fake.only_fault("warn", "h", "service.config")
    del fake.hosts["h"]["fastchat_workers"]
    assert "Did you mean 'fastchat_workers'?" in fake.only_fault("fail", "h", "service.config", only="service")


def from_ansible(tmp_path, variables):
    (tmp_path / "hosts.yml").write_text(json.dumps({"gpu": {"hosts": {"h": variables}}}))
    return dict(load("hosts.yml", tmp_path)["gpu"])["h"]


@pytest.mark.parametrize(
    ("variables", "places"),
    [
        ({"serve": [CONTROLLER]}, ["serve[0]"]),
        ({"serve": "{{ site }}"}, []),
        ({"serve": ["{{ first }}"], "first": CONTROLLER, "own_keys": ["first"]}, ["serve[0]"]),
        ({"serve": [{"kind": "{{ site }}"}], "own_keys": ["serve"]}, []),
        ({"serve": [{"kind": "site"}], "own_keys": ["serve"], "gpufleet_serve": [CONTROLLER]}, ["serve[0]"]),
        ({"serve": [{"kind": "site"}], "gpufleet_serve": None}, []),
        ({"gpufleet_fastchat_controller": {}, "gpufleet_fastchat_workers": [WORKER]}, ["fastchat_controller"]),
    ],
)
def test_serve_in_an_ansible_inventory(tmp_path, variables, places):
    data = from_ansible(tmp_path, variables)
    assert (list(host_of(data).services)[:1], warnings(data)) == (places, [])


def test_a_serve_that_cannot_be_rendered_removes_nothing(tmp_path):
    ((text, stops),) = warnings(from_ansible(tmp_path, {"serve": "{{ servces }}"}), ["chat"])
    assert ("could not be rendered" in text, stops) == (True, True)
    assert warnings(from_ansible(tmp_path, {"serve": "{{ site }}", "site": "yes"}), ["chat"]) == []


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"serve": [worker(model="{{ model }}")]}, "serve: the template needs the variable model"),
        ({"serve": '[{"kind": "mii", "share_gpus": true}]'}, "serve: the value was read as text"),
        ({"serve": "[{{ entry }}]", "entry": '{"kind": "mii"}'}, "serve: the value was read as text"),
        ({"gpufleet_serve": [WORKER]}, "gpufleet_serve: the value is no list of services"),
    ],
)
def test_a_serve_of_ansibles_that_cannot_be_read(tmp_path, variables, words):
    with pytest.raises(UsageError, match=words):
        from_ansible(tmp_path, variables)


@pytest.mark.parametrize(
    ("serve", "words"), [([CONTROLLER | {"prot": 1}], "serve[0].prot: unknown key"), ([UNKNOWN], "unknown kind 'tgi'")]
)
def test_serve_after_data(tmp_path, serve, words):
    workspace = Workspace(tmp_path / "workspace")
    workspace.write({"@local": {}})
    arguments = ("inventory/gpu.py", "deploys/serve.py", "--dry", "--data", f"serve={json.dumps(serve)}")
    assert words in workspace.run("pyinfra", *arguments, status=2).text
