"""The real HAProxy on loopback, before servers that tell what they were sent."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from gpufleet.agent.actions import routing
from gpufleet.agent.core import history
from gpufleet.agent.core.common import HostError
from gpufleet.agent.trials import gateway as trials
from tests.lab.gateway import Client, local_gateway
from tests.support import eventually, free_ports, http_server

pytestmark = pytest.mark.lab
KEYS = {"SEARCH": "sk-search", "OLD": "sk-old#'\"$%", "NEW": "sk-new"}
API_KEYS = {"search": {"env": "SEARCH"}, "support": [{"env": "NEW"}, {"env": "OLD"}]}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, bundle):
    with local_gateway(tmp_path_factory.mktemp("gateway"), bundle, KEYS, api_keys=API_KEYS, max_request_mib=4) as found:
        yield found


def client_of(gateway, key="sk-search"):
    return Client(f"http://127.0.0.1:{gateway.port}", key)


def metrics_page(gateway, path):
    return Client(f"http://127.0.0.1:{gateway.metrics_port}").ask(path)[1]


def states(gateway):
    return [one["state"] for one in metrics_page(gateway, "/replicas")]


class Echo:
    def __init__(self, name, key):
        self.name, self.key, self.health, self.held, self.release = name, key, 200, 0, threading.Event()

    def __call__(self, request):
        if self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            return 401, {}
        if request.path == "/health":
            return self.health, {}
        if b"hold" in request.body[:100]:
            self.held += 1
            self.release.wait(60)
        if b"break" in request.body[:100]:
            return None
        return 200, {
            "from": self.name,
            "path": request.path,
            "headers": str(request.headers),
            "size": len(request.body),
        }


@contextmanager
def replicas(gateway, *changes):
    with ExitStack() as stack:
        echoes = [Echo(number, change.get("key")) for number, change in enumerate(changes)]
        for echo, change in zip(echoes, changes, strict=True):
            echo.route = {"url": stack.enter_context(http_server(echo))} | change
            stack.callback(echo.release.set)
        gateway.route(*(echo.route for echo in echoes))
        yield echoes


@contextmanager
def held(gateway, echoes):
    """A request that its replica does not answer until the block ends. Yield that replica."""
    client, answers = client_of(gateway), []
    thread = threading.Thread(target=lambda: answers.append(client.ask(CHAT, {"model": "m", "hold": 1})[0]))
    thread.start()
    echo = eventually(lambda: next((one for one in echoes if one.held), None), 10)
    yield echo
    echo.release.set()
    thread.join(10)
    assert answers == [200]


def served_by(client, count=6):
    return Counter(client.ask(CHAT, {"model": "m"})[1].get("from") for _ in range(count))


def test_each_client_has_its_keys_and_replicas_see_only_their_own(gateway):
    with replicas(gateway, {"key": "a#'\"$%[x]\\"}, {"key": "b"}, {}):
        for key in KEYS.values():
            client = client_of(gateway, key)
            replies = [client.ask(f"{CHAT}?api_key={key[:6]}", {"model": "m"}, **{"X-Api-Key": key}) for _ in range(3)]
            assert {(status, reply["from"]) for status, reply in replies} == {(200, 0), (200, 1), (200, 2)}
            assert "sk-" not in str(replies)
        for key in (None, "sk-searc", "b"):
            for path, body in (
                (CHAT, {"model": "m", "text": "x" * 3_000_000}),
                ("/v1/models", None),
                ("/metrics", None),
            ):
                status, reply = client_of(gateway, key).ask(path, body)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    stored = [
        path for name in ("releases", "secrets", "var", "logs") for path in (gateway.layout.prefix / name).rglob("*")
    ]
    assert not [path for path in stored if path.is_file() and b"sk-" in path.read_bytes()]


def test_clients_reach_only_the_inference_routes(gateway):
    client = client_of(gateway)
    with replicas(gateway, {}):
        for path in (CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses"):
            assert client.ask(path, {"model": "m"})[1]["path"] == path
        closed = "/ /metrics /health /slots /invocations /replicas /v1/load_lora_adapter /v1/completions/../../props"
        assert {client.ask(path, body)[0] for path in closed.split() for body in (None, {"model": "m"})} == {404}
        assert client.ask(CHAT)[0] == 405
        own = {"file": str(gateway.layout.secret("gateway", "own_key"))}
        found = trials.routes(f"http://127.0.0.1:{gateway.port}", f"http://127.0.0.1:{gateway.metrics_port}", own, 30)
    assert (found["strangers"], found["passed_on"], found["replicas"][0]["stranger"]) == ([401, 401], [], 200)


NAMES = ["org/b", 'a "big" one', "back\\slash's #1 %s $x", "模型 é 🦙", "m"]


def test_any_name_routes_wherever_it_stands_in_the_body(gateway):
    client, deep = client_of(gateway), json.loads('{"model": "org/b", "a": [' * 50 + "]}" * 50)
    with replicas(gateway, *({"models": [name, f"also {name}"]} for name in NAMES)):
        listed = [one["id"] for one in client.ask("/v1/models")[1]["data"]]
        assert listed == sorted([*NAMES, *(f"also {name}" for name in NAMES)])
        assert client.ask("/v1/models/org%2Fb")[1]["id"] == client.ask("/v1/models/org/b")[1]["id"] == "org/b"
        for number, name in enumerate(NAMES):
            decoys = {"user": "model", "text": '\\", "model": "org/b", \\' * 100_000, "tools": deep}
            for body in (
                json.dumps({"model": f"also {name}"}, ensure_ascii=False, indent=2),
                json.dumps(decoys | {"model": name}),
                json.dumps(decoys | {"tools": {'a"model': "org/b", "model": {}}, "model": name}),
                json.dumps({"model": name}).replace("/", "\\/").replace("model", "mod\\u0065l"),
            ):
                reply = client.ask(CHAT, body.encode())[1]
                assert (reply["from"], reply["size"]) == (number, len(body.encode()))


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"model": "M"}, 404, "model_not_found"),
        ({"tools": {"model": "m"}}, 400, "missing_model"),
        ({"model": 1}, 400, "missing_model"),
        (b'{"model": "m', 400, "missing_model"),
        (b"", 400, "missing_model"),
        ({"text": "x" * (5 << 20), "model": "m"}, 413, "request_too_large"),
        ({"model": "m", "break": 1}, 502, "replica_failed"),
        ({"model": "drained"}, 503, "no_replica"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_have_openais_shape(gateway, body, status, code):
    with replicas(gateway, {}, {"models": ["drained"], "serving": False}):
        found, reply = client_of(gateway).ask(CHAT, body)
    assert (found, reply["error"]["code"], sorted(reply["error"])) == (
        status,
        code,
        ["code", "message", "param", "type"],
    )


def test_a_request_with_its_model_first_may_be_of_any_size(gateway):
    with replicas(gateway, {}):
        assert client_of(gateway).ask(CHAT, {"model": "m", "text": "x" * (9 << 20)})[1]["size"] > 9 << 20


def test_a_body_may_come_in_chunks_and_an_answer_is_passed_on_as_it_comes(gateway):
    seen = threading.Event()

    def stream(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
        request.wfile.write(b"last\n" if request.path == "/health" or seen.wait(10) else b"late\n")

    with http_server(stream) as url:
        gateway.route({"url": url})
        reply = client_of(gateway).send(CHAT, iter([b'{"mod', b'el": "m"}']), Expect="100-continue")
        assert reply.readline() == b"first\n"
        seen.set()
        assert reply.readline() == b"last\n"


def test_the_least_loaded_replica_gets_the_request(gateway):
    with replicas(gateway, {}, {}) as echoes:
        assert served_by(client_of(gateway)) == {0: 3, 1: 3}
        with held(gateway, echoes) as busy:
            assert served_by(client_of(gateway)) == {1 - busy.name: 6}


def test_a_request_for_a_dead_replica_goes_to_another_with_that_ones_key(gateway):
    with replicas(gateway, {"key": "stays"}) as (alive,):
        with http_server(Echo(1, "a")) as one, http_server(Echo(2, "b")) as two:
            gateway.route(alive.route, {"url": one, "key": "a"}, {"url": two, "key": "b"})
            assert len(served_by(client_of(gateway))) == 3
        assert served_by(client_of(gateway)) == {0: 6}
        assert 'requests_total{client="search",model="m",status="200"} 12\n' in metrics_page(gateway, "/metrics")
        gateway.route({"url": f"http://127.0.0.1:{free_ports(1)[0]}"})
        assert client_of(gateway).ask(CHAT, {"model": "m"})[1]["error"]["code"] == "no_replica"


def test_a_sick_replica_stays_out_through_a_reload_and_comes_back_by_itself(gateway):
    with replicas(gateway, {"key": "a"}, {"key": "b"}) as (sick, well):
        sick.health = 503
        eventually(lambda: states(gateway) == ["down", "up"], 10)
        gateway.route(sick.route, well.route | {"models": ["m", "n"]})
        assert (states(gateway), served_by(client_of(gateway))) == (["down", "up"], {1: 6})
        sick.health = 200
        eventually(lambda: states(gateway) == ["up", "up"], 10)


def test_an_open_connection_follows_new_routes_and_new_keys_and_a_drain_outlasts_both(gateway):
    stays, revoked = client_of(gateway), client_of(gateway, KEYS["OLD"])
    with replicas(gateway, {}, {}) as echoes, held(gateway, echoes) as busy:
        assert served_by(stays) == served_by(revoked) == {1 - busy.name: 6}
        gateway.route(*(echo.route | {"serving": echo is busy} for echo in echoes))
        assert served_by(stays) == {busy.name: 6}
        output = gateway.deploy(api_keys=API_KEYS | {"support": {"env": "NEW"}}, max_request_mib=4)
        assert "reloading gateway: its api_keys has changed" in output
        assert revoked.ask(CHAT, {"model": "m"})[0] == 401
    gateway.deploy(api_keys=API_KEYS, max_request_mib=4)


def test_many_clients_at_once_all_get_their_answers_through_reloads(gateway):
    """Without a replica, so that all the work is HAProxy's and Lua's."""

    def ask(number):
        client = client_of(gateway)
        return [client.ask(CHAT, {"text": ["a"] * (number % 3 * 2500), "model": "m"})[0] for _ in range(5)]

    out = {"url": f"http://127.0.0.1:{free_ports(1)[0]}", "serving": False}
    gateway.route(out)
    with ThreadPoolExecutor(64) as pool:
        answers = pool.map(ask, range(1000))
        for name in "abc":
            gateway.route(out | {"name": name})
        assert Counter(status for five in answers for status in five) == {503: 5000}


def test_metrics_count_requests_by_client_model_and_status(gateway):
    with replicas(gateway, {"models": ["m", 'a "b"']}):
        for key, model in (("sk-search", "m"), ("sk-search", "m"), ("sk-new", 'a "b"'), ("sk-new", "x"), ("no", "m")):
            client_of(gateway, key).ask(CHAT, {"model": model})
        client_of(gateway).ask(CHAT, {"model": "m", "break": 1})
        lines = metrics_page(gateway, "/metrics").replace("gpufleet_gateway_", "").splitlines()
        assert "haproxy_backend_response_time_average_seconds" in metrics_page(gateway, "/haproxy/metrics")
    assert sorted(line for line in lines if line[0] != "#") == [
        'replica_requests{host="h",service="r0"} 0',
        'replica_up{host="h",service="r0"} 1',
        'requests_total{client="",model="",status="401"} 1',
        'requests_total{client="search",model="m",status="200"} 2',
        'requests_total{client="search",model="m",status="502"} 1',
        'requests_total{client="support",model="",status="404"} 1',
        'requests_total{client="support",model="a \\"b\\"",status="200"} 1',
    ]


def test_a_drain_closes_the_port_and_waits_for_the_streams(gateway):
    drain = history.health_of(gateway.layout.current)["gateway"]["drain"]["arguments"]
    with replicas(gateway, {}) as echoes:
        with held(gateway, echoes):
            with pytest.raises(HostError, match="it still has requests after 1 s"):
                routing.drain(**drain, timeout=1)
            with pytest.raises(ConnectionRefusedError):
                client_of(gateway).ask("/v1/models")
        assert routing.drain(**drain, timeout=10) == {}
        gateway.invoke("restart")
        assert client_of(gateway).ask("/v1/models")[0] == 200
