"""The layer for servers of the OpenAI API, by a mock engine and a mock front on it, against a server on loopback."""

import json

import pytest

from gpufleet.agent import trials
from gpufleet.agent.trials import openai, streams
from gpufleet.fleet.fleet import InventoryError
from gpufleet.services import KINDS
from gpufleet.services.base import Process, Service, declared_of_kind, trial
from gpufleet.services.language import GENERATION
from gpufleet.services.openai import OpenAIEngine, OpenAIFront, models_behind
from tests.fakes import FakeFleet, sized
from tests.support import ROOT, http_server


class Mock(OpenAIEngine):
    kind = "mock"
    default_port = 9000
    generate_check = "mock.generate"

    def process(self, planned):
        return Process(["mock", "--port", str(planned.port), "--key-file", str(self.key_file(planned))], {}, {})


class OtherMock(OpenAIEngine):
    kind = "other_mock"
    default_port = 9000
    generate_check = "other.generate"
    process = Mock.process


class MockFront(OpenAIFront):
    kind = "mock_front"
    default_port = 8000
    generate_check = "front.routes"
    tasks = ("generate",)

    def upstreams(self, declared, directory):
        return declared_of_kind(directory, OpenAIEngine)

    def process(self, planned):
        return Process(["front"], {}, {})

    def readiness_probes(self, planned):
        return [self.page_trial(planned)]

    def relay_trial(self, planned, model, backends, task):
        call = trial(openai.generate, planned.host, GENERATION.of(model))
        return call(planned.url, self.page, list(self.page_statuses), model, "15, 16,", None, 5)


def chunk(text, finish=None):
    return f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': finish}]})}\n\n"


DONE = "data: [DONE]\n\n"
COUNTS = chunk(" 17") + chunk(", 18", "length")
VECTORS = [[1, 0], [0.9, 0.1], [0, 1]]


class Server:
    """It generates with `stream` or embeds with `vectors`, and refuses the other."""

    def __init__(self, stream=COUNTS + DONE, vectors=None, key=None, page=405):
        self.stream, self.vectors, self.key, self.page, self.posts = stream, vectors, key, page, []

    def __call__(self, request):
        if self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            return 401, {}
        if request.command == "GET":
            return self.page, {}
        self.posts.append(json.loads(request.body))
        if request.path == "/v1/embeddings" and self.vectors:
            return 200, {"data": [{"index": place, "embedding": one} for place, one in enumerate(self.vectors)][::-1]}
        if request.path == "/v1/completions" and not self.vectors:
            return 200, self.stream.encode()
        return 400, {"error": {"message": "the model does not support that"}}


@pytest.fixture
def fleet_with(tmp_path):
    """A workspace with a stack for the mocks. Its checks are loaded anew, and so know them."""
    mocks = [Mock, OtherMock, MockFront]
    lock = json.loads((ROOT / "stacks/fastchat-light.lock.json").read_text()) | {"kinds": [mock.kind for mock in mocks]}
    (tmp_path / "stacks").mkdir()
    (tmp_path / "stacks/mocks.lock.json").write_text(json.dumps(lock | {"name": "mocks"}))
    KINDS.extend(mocks)
    yield lambda hosts, **snapshot: FakeFleet(hosts, tmp_path, **snapshot)
    del KINDS[-len(mocks) :]


def serving(kind="mock", **settings):
    return {"device": "cpu", "serve": [{"kind": kind, "name": "t", "model": "org/model"} | settings]}


def really(call):
    return trials.run({"only": call.to_json()})["only"]


@pytest.fixture
def mock(fleet_with):
    """A fleet of one mock, whose trials are really made to the server."""

    def at(url, managed=True, **settings):
        port = int(url.rpartition(":")[2])
        listeners = [{"address": "127.0.0.1", "port": port, "uid": 0}]
        fleet = fleet_with({"h": serving(port=port, **settings) | {"managed": managed}}, listeners=listeners)
        fleet.answer = lambda service, call, changes: really(call)
        return fleet

    return at


@pytest.mark.parametrize(
    ("server", "check", "said"),
    [
        (Server(), "mock.generate", "pass: t continued '11, 12, 13, 14, 15, 16,' with ' 17, 18'"),
        (Server(), "model.embeddings", "skip: t: its task is to generate"),
        (Server(chunk("!!!!!!!!", "length") + DONE), "mock.generate", "fail: t answers with garbage"),
        (Server(COUNTS), "mock.generate", "fail: t does not finish a stream: the stream ended with no [DONE]"),
        (Server(vectors=VECTORS), "model.embeddings", "pass: t gives vectors of 2 values"),
        (Server(vectors=VECTORS), "mock.generate", "skip: t: its task is to embed"),
        (Server(vectors=[[1, 1]] * 3), "model.embeddings", "fail: t gives wrong embeddings"),
    ],
)
def test_an_engine_is_judged_under_its_own_id_with_no_check_of_its_own(mock, server, check, said):
    with http_server(server) as url:
        (found,) = [one for one in mock(url).findings(only="mock,model.embeddings") if one.check == check]
    assert f"{found.status}: {found.message}".startswith(said)


def test_a_request_that_an_engine_does_not_take_is_a_failure_only_if_that_is_its_task(mock):
    with http_server(Server()) as url:
        assert mock(url).said("model.embeddings").startswith("unknown: t does not embed, and its task is not known")
        assert mock(url, task="embed").said("model.embeddings").startswith("fail: t gives no embeddings")


@pytest.mark.parametrize(
    ("server", "words", "patience"),
    [
        (Server(), None, None),
        (Server(vectors=VECTORS), None, None),
        (Server(chunk("!!!!!!!!", "length") + DONE), 'add "mock.generate" to ignore_checks', 0),
        (Server(chunk(" 17")), "does not finish a stream", 0),
        (Server(vectors=[[1, 1]] * 3), 'add "model.embeddings" to ignore_checks', 0),
        (Server(page=503), "HTTP 503", None),
    ],
)
def test_readiness_is_a_judged_answer(mock, server, words, patience):
    with http_server(server) as url:
        (service,) = mock(url).plan()["h"].services
        (result,) = map(really, service.spec.readiness_probes(service))
    assert words in result["error"] if words else result["error"] is None
    assert result.get("patience") == patience


def test_a_deployed_engine_is_healthy_on_its_own_stack(fleet_with):
    fleet = fleet_with({"h": serving(task="generate")}, models=sized())
    assert [one for one in fleet.findings(deep=True) if one.status not in ("pass", "skip")] == []
    assert fleet.said("mock.generate").startswith("pass: ")
    assert {stack.lock.name for stack in fleet.plan()["h"].stacks.values()} == {"mocks"}


def test_an_ignored_check_waives_readiness_visibly(fleet_with):
    plan = fleet_with({"h": serving(task="generate") | {"ignore_checks": ["mock.generate"]}}).plan()["h"]
    (service,) = plan.services
    assert [probe.action for probe in service.spec.readiness_probes(service)] == ["web.answers"]
    assert [note.check for note in plan.notes] == ["mock.generate"]


def test_the_key_is_sent_but_never_stored_and_another_program_does_not_get_it(mock, monkeypatch):
    monkeypatch.setenv("KEY", "marker-key")
    keyed = {"api_key": {"env": "KEY"}, "task": "generate"}
    server, other = Server(key="marker-key"), Server(page=200)
    with http_server(server) as url, http_server(other) as other_url:
        assert mock(url, managed=False, **keyed).said("mock.generate").startswith("pass: ")
        assert mock(other_url, managed=False, **keyed).said("mock.generate").startswith("fail: ")
    assert ([post["model"] for post in server.posts], other.posts) == (["model"], [])
    (service,) = mock(url, **keyed).plan()["h"].services
    (probe,) = service.spec.readiness_probes(service)
    assert probe.arguments["key"] == {"file": service.process.command[-1]}
    assert '"Authorization: Bearer $KEY"' in service.spec.example(service, "")[1]


def test_an_engine_beyond_loopback_needs_a_key(fleet_with):
    with pytest.raises(InventoryError, match="needs a key"):
        fleet_with({"h": serving(listen="0.0.0.0")})
    listeners = [{"address": "0.0.0.0", "port": 9000, "uid": 0}]
    fleet = fleet_with({"h": serving() | {"managed": False}}, listeners=listeners)
    fleet.results["h", "t", "answers"] = {"status": 405}
    assert fleet.said("host.ports") == "warn: t: /v1/completions is open on 0.0.0.0 with no key"


def test_a_front_finds_the_replicas_of_a_model_whatever_their_kinds_and_is_not_blamed_for_them(fleet_with):
    front = {"device": "cpu", "serve": [{"kind": "mock_front", "name": "f"}]}
    fleet = fleet_with({"edge": front, "a": serving(task="generate"), "b": serving("other_mock", task="generate")})
    replicas = models_behind(fleet.plan()["edge"].services[0])["model"]
    assert [(one.url, one.spec.pools(one)) for one in replicas] == [
        ("http://192.0.2.2:9000", ["t", "model"]),
        ("http://192.0.2.3:9000", ["t", "model"]),
    ]
    assert fleet.said("front.routes", limit=["edge"]) == "pass: f streams model to a proper end"
    fleet.results["b", "t", "generate"] = {"error": "it broke off"}
    fleet.only_fault("fail", "b", "other.generate", only="front,mock,other")
    assert ("edge", "f", "generate model") not in fleet.calls


def test_an_unfinished_kind_is_refused_where_it_is_defined():
    with pytest.raises(TypeError, match="Half does not define default_port, process, readiness_probes"):

        class Half(Service):
            kind = "half"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 2, 1000])
def test_events_are_read_however_they_are_split(newline, size):
    text = "\ufeffdata: é\n\n: ping\n\nevent: error\nid: 1\ndata:one\ndata:  two\n\ndata\n\ndata: last\ndata: cut"
    stream = text.replace("\n", newline).encode()
    blocks = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert list(streams.events(blocks)) == [("message", "é"), ("error", "one\n two"), ("message", "last")]


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (": ping\r\n\r\nevent: ping\ndata: 12:00\n\n", None),
        ('data: {"choices": [], "usage": {"total_tokens": 9}, "error": null}\n\n', None),
        ('data: {"error": {"message": "out of memory", "code": 500}}\n\n', "stream: out of memory, after ' 17, 18'"),
        ('data: {"object": "error", "message": "engine died"}\n\n', "stream: engine died"),
        ('data: {"error_code": 50002, "text": "CUDA error"}\n\n', "stream: CUDA error"),
        ("event: error\ndata: overloaded\n\n", "stream: overloaded"),
        ("data: <html>\n\n", "holds no completion"),
        ('data: {"choices": [3]}\n\n', "holds no completion"),
        (chunk("", "abort"), "no finish_reason"),
    ],
)
def test_what_a_stream_may_hold_beside_text(middle, words):
    with http_server(Server(COUNTS + middle + DONE)) as url:
        result = openai.completion(url, "m", "prompt", None, 5)
    assert result["text"] == " 17, 18"
    assert words in result["error"] if words else result["error"] is None
