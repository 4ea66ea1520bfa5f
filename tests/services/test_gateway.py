"""A gateway's settings, its plan and its checks, on fake fleets."""

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from gpufleet.fleet.fleet import InventoryError
from gpufleet.report.gateways import urls_to_hand_out
from tests.certificates import write_certificate
from tests.fakes import FakeFleet, flag, fleet_of, plan_of, seen_route
from tests.plan.test_replicas import order

REPLICA = {
    "kind": "llamacpp",
    "name": "chat",
    "model": "/models/smol.gguf",
    "model_names": ["smol"],
    "task": "generate",
}
OPEN = {"listen": "0.0.0.0", "api_keys": {"search": {"env": "SEARCH"}}}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SEARCH", "sk-search")


def edge(**settings):
    return {"device": "cpu", "serve": [{"kind": "gateway", **settings}]}


def node(**changes):
    return {"device": "cpu", "serve": [REPLICA | changes]}


def fleet(**settings):
    fake = FakeFleet({"edge": edge(**OPEN | settings), "a": node(), "b": node()})
    fake.snapshots["edge"].services["gateway"].compared_secrets = ["api_keys", "tls"]
    return fake


def seeing(fake, **changes):
    """What the gateway tells of the replica on b."""
    a, b = (fake.plan()[name].services[0] for name in "ab")
    routes = [seen_route(a), *([seen_route(b, **changes)] if changes else [])]
    fake.results["edge", "gateway", "routes"] = {"replicas": routes}
    return fake


@pytest.mark.parametrize(
    ("data", "key", "words"),
    [
        (edge(listen="0.0.0.0"), "serve[0].api_keys", "a gateway that listens on 0.0.0.0 needs keys"),
        (edge(api_key={"env": "A"}), "serve[0].api_key", "Give each client a key"),
        (edge(api_keys={"a": "sk-plain"}), "serve[0].api_keys.a", "a secret is not written in the inventory"),
        (edge(api_keys={"a": []}), "serve[0].api_keys.a", ""),
        (edge(api_keys={"a b": {"env": "A"}}), "serve[0].api_keys.a b", "Use up to 100 letters"),
        (edge(tls={"cert": "cert.pem"}), "serve[0].tls.key", "missing"),
        (edge(api_keys={"env": "SEARCH"}), "serve[0].api_keys", "Give each client a key"),
        (edge(api_keys=[{"env": "SEARCH"}]), "serve[0].api_keys", "Give each client a key"),
        (edge(tls=True), "serve[0].tls", '"cert": "PATH"'),
        (edge(tls={"cert": {"file": "c"}, "key": {"file": "k"}}), "serve[0].tls", '"cert": "PATH"'),
        (edge(metrics_port=8000), "serve[0].metrics_port", "port 8000 is used twice"),
        (edge() | {"managed": False}, "serve[0]", "does not manage"),
    ],
)
def test_a_mistake_is_refused(data, key, words):
    with pytest.raises(InventoryError) as caught:
        fleet_of({"h": data})
    (mistake,) = caught.value.mistakes
    assert mistake.key.startswith(key)
    assert words in str(mistake)
    assert "sk-plain" not in str(mistake)


def refusal(**settings):
    with pytest.raises(InventoryError) as caught:
        fleet_of({"h": edge(**settings)}).service_secrets("h")
    return str(caught.value)


def test_two_clients_cannot_share_a_key():
    assert "a and b have the same key" in refusal(api_keys={"a": {"env": "SEARCH"}, "b": [{"env": "SEARCH"}]})


def test_a_bad_certificate_is_refused(tmp_path):
    good, other = write_certificate(tmp_path / "good", "a"), write_certificate(tmp_path / "other", "a")
    cases = {
        "is not the key of": good | {"key": other["key"]},
        "holds no certificate": good | {"cert": good["key"]["file"]},
        "holds no private key": good | {"key": {"file": good["cert"]}},
        "cannot read": good | {"cert": str(tmp_path / "absent")},
        "expired on": write_certificate(tmp_path / "old", "a", days=-1),
        "is not valid before": write_certificate(tmp_path / "early", "a", since=1),
        "has a passphrase": write_certificate(tmp_path / "locked", "a", passphrase=b"x"),
        "only 1024 bits": write_certificate(tmp_path / "weak", "a", key=rsa.generate_private_key(65537, 1024)),
    }
    for words, tls in cases.items():
        assert words in refusal(tls=tls)


def test_a_certificate_reads_the_same_however_it_was_saved(tmp_path, monkeypatch):
    tls = write_certificate(tmp_path, "a")
    clean = fleet_of({"h": edge(tls=tls)}).service_secrets("h")
    for path in (tmp_path / "cert.pem", tmp_path / "key.pem"):
        path.write_bytes(b"\xef\xbb\xbfBag Attributes\r\n" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    monkeypatch.setenv("KEY", (tmp_path / "key.pem").read_text())
    for saved in (tls, tls | {"key": {"env": "KEY"}}):
        assert fleet_of({"h": edge(tls=saved)}).service_secrets("h") == clean


def test_a_replica_has_a_key_as_soon_as_there_is_a_gateway():
    assert "--api-key-file" not in plan_of(node()).services[0].process.command
    plan = FakeFleet({"edge": edge(), "a": node(), "b": node(api_key={"env": "SEARCH"})}).plan()
    for name, secret in (("a", "replica_key"), ("b", "api_key")):
        (service,), (entry,) = plan[name].services, plan[name].release["services"]
        assert service.process.command[-2:] == ["--api-key-file", f"/opt/gpufleet/secrets/chat/{secret}"]
        assert flag(service, "--threads-http") == "256"
        assert (entry["endpoint"]["secret"], entry["endpoint"]["bind"]) == (secret, plan[name].address)


def test_replicas_leave_its_release_alone_and_its_settings_only_reload_it():
    fake = fleet()
    fake.hosts["b"]["serve"].append(REPLICA | {"name": "more"})
    del fake.hosts["a"], fake.snapshots["a"]
    assert not fake.changes("edge").release_is_due
    fake.hosts["edge"] = edge(**OPEN, port=8443, idle_timeout=9)
    fake.snapshots["edge"].services["gateway"].stale_secrets = ["api_keys"]
    assert list(fake.changes("edge").steps()) == [
        "reload gateway: its api_keys has changed; its haproxy.cfg has changed"
    ]


def test_a_host_that_haproxy_is_not_built_for_is_refused():
    (problem,) = plan_of(edge(), glibc="2.31").problems
    assert "2.34" in problem.message


def test_the_url_has_an_address_that_clients_can_call(tmp_path):
    def url(**settings):
        (line,) = urls_to_hand_out(fleet(**settings).plan())
        return line.plain.partition(": ")[2]

    assert url() == "http://192.0.2.1:8000/v1"
    assert url(listen="127.0.0.1").startswith("http://127.0.0.1:8000/v1 (only from edge")
    assert url(tls=write_certificate(tmp_path, "edge")) == "https://edge:8000/v1"
    assert (
        url(tls=write_certificate(tmp_path, "llm.test"))
        == "https://192.0.2.1:8000/v1 (its certificate is for llm.test)"
    )


def test_a_healthy_gateway_passes_even_with_no_replica():
    fake = fleet()
    assert {one.status for one in fake.findings()} == {"pass", "skip"}
    assert "pass: gateway reaches 2 of 2 replicas, and refuses strangers" in fake.said("gateway.routes")
    assert "pass: gateway streams" in fake.said("gateway.generate")
    assert {one.status for one in FakeFleet({"edge": edge()}).findings()} == {"pass", "skip"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "does not route to chat on b\ninvoke deploy --limit b"),
        ({"state": "out"}, "does not route to chat on b"),
        ({"port": 9}, "has an earlier address"),
        ({"models": ["old"]}, "earlier names of chat on b"),
        ({"state": "down", "check": "Layer4 timeout "}, "down: Layer4 timeout\nLet edge reach 192.0.2.3:8180."),
        ({"state": "down", "check": "Layer7 wrong status 401"}, "401\ninvoke deploy --limit b"),
        ({"stranger": 400}, "chat on b takes requests with no key"),
    ],
)
def test_a_wrong_route_fails_the_gateway(changes, words):
    assert words in seeing(fleet(), **changes).only_fault("fail", "edge", "gateway.routes")


def test_a_route_that_is_not_planned_fails():
    fake = seeing(fleet(), state="up")
    del fake.hosts["b"], fake.snapshots["b"]
    assert "chat on b, which is not planned\ninvoke deploy --limit edge" in fake.only_fault(
        "fail", "edge", "gateway.routes"
    )


@pytest.mark.parametrize("found", [{"strangers": [401, 400]}, {"passed_on": ["/slots"]}, {"error": "silent"}])
def test_a_gateway_that_lets_too_much_in_fails(found):
    fake = fleet()
    fake.results["edge", "gateway", "routes"] = found
    fake.only_fault("fail", "edge", "gateway.routes")


@pytest.mark.parametrize(("trial", "check"), [("answers", "service.running"), ("generate", "llamacpp.generate")])
def test_a_replicas_own_fault_is_not_the_gateways(trial, check):
    fake = seeing(fleet(), state="down")
    fake.results["b", "chat", trial] = {"error": "silent"}
    fake.only_fault("fail", "b", check)


def test_a_silent_host_is_not_the_gateways_fault_and_one_in_maintenance_is_nobodys():
    fake = seeing(fleet(), state="down")
    del fake.snapshots["b"]
    fake.only_fault("fail", "b", "host.reachable")
    fake.hosts["b"]["maintenance"] = True
    assert "pass: gateway reaches 1 of 1" in fake.said("gateway.routes")


def test_garbage_through_the_gateway_fails():
    fake = fleet()
    fake.results["edge", "gateway", "generate smol"] = {"text": "!!!!!!!!"}
    assert "streams garbage from smol" in fake.only_fault("fail", "edge", "gateway.generate")


@pytest.mark.parametrize(("days", "status"), [(21, "pass"), (20, "warn"), (-1, "fail")])
def test_the_certificate_is_judged_by_its_end(tmp_path, days, status):
    fake = fleet(tls=write_certificate(tmp_path, "edge", days=days))
    fake.results["edge", "gateway", "routes"] = {"certificate": (tmp_path / "cert.pem").read_text()}
    assert fake.said("gateway.certificate").startswith(f"{status}: the certificate of gateway expire")
    assert any("expires on" in note.message for note in fake.changes("edge").notes) == (status == "warn")


def test_two_gateways_are_never_in_one_batch():
    fake = FakeFleet(
        {name: data | {"rollout_batch": 4} for name, data in {"a": node(), "e": edge(), "f": edge()}.items()}
    )
    assert order(fake, "aef") == ["a", "e", "f"]


@pytest.mark.parametrize("slip", ["sk-live-SECRET99", "hf_abcdefghijklmnopqrstuvwxyzSECRET"])
def test_a_key_in_the_place_of_its_variables_name_is_not_shown(slip):
    with pytest.raises(InventoryError, match='that "env" names is empty') as raised:
        fleet_of({"e": edge(api_keys={"a": {"env": slip}})}).service_secrets("e")
    assert "SECRET" not in str(raised.value)


def test_a_replica_that_listens_on_loopback_is_told_so():
    (problem,) = FakeFleet({"e": edge(), "a": node(listen="127.0.0.1")}).plan()["a"].problems
    assert problem.fix.startswith("Remove listen from chat")


def test_a_gateway_on_its_earlier_port_is_not_taken_for_broken():
    fake = FakeFleet({"e": edge()})
    fake.hosts["e"] = edge(port=9000)
    assert "runs with earlier settings" in fake.said("service.running")
