"""Judging answers, and the gates and trials that ask for them. tests/lab has the same against the real programs."""

import json
import math

import pytest

from gpufleet.agent import trials
from gpufleet.agent.probe.model_task import dimensions_of, task_of
from gpufleet.agent.trials import fastchat_gates, fastchat_tasks, mii
from gpufleet.agent.trials.judging import garbage, holds_nan, judge_vectors
from tests.support import free_ports, http_server

RIGHT = [[1, 0], [0.9, 0.1], [0, 1]]
SAMPLES = {"generate": {"prompt": "15, 16,", "expect": "17"}}


@pytest.mark.parametrize(
    ("config", "files", "task"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, [], "generate"),
        ({"architectures": ["T5ForConditionalGeneration"]}, [], "generate"),
        ({"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForSeq2SeqLM": "x"}}, [], "generate"),
        ({"architectures": ["BloomModel"], "model_type": "bloom"}, [], "generate"),
        ({"architectures": ["BertModel"]}, [], "embed"),
        ({"architectures": ["BertForMaskedLM"]}, [], "embed"),
        ({"architectures": ["Qwen3ForCausalLM"]}, ["modules.json"], "embed"),
        ({"architectures": ["DistilBertForSequenceClassification"]}, [], None),
        ({}, [], None),
    ],
)
def test_the_task_that_a_models_files_tell(config, files, task):
    assert task_of(config, files) == task


def test_pooling_and_dense_layers_change_the_size():
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1"}]
    files = {"config.json": {"hidden_size": 8}, "modules.json": modules, "2/config.json": {"out_features": 3}}
    files["1/config.json"] = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    assert dimensions_of(files.get) == 16
    modules.append({"type": "sentence_transformers.models.Dense", "path": "2"})
    assert dimensions_of(files.get) == 3


@pytest.mark.parametrize(
    ("vectors", "again", "size", "words"),
    [
        (RIGHT, RIGHT, 2, None),
        (RIGHT, RIGHT, 384, "the model's size is 384"),
        (RIGHT, RIGHT[::-1], 2, "the same text got two vectors"),
        (RIGHT, RIGHT, None, None),
        ([RIGHT[0], *RIGHT[:0:-1]], [RIGHT[0], *RIGHT[:0:-1]], 2, "no nearer"),
        ([[1, 1]] * 3, [[1, 1]] * 3, 2, "no nearer"),
        ([[math.nan, 1]] * 3, RIGHT, 2, "NaN"),
        ([[0, 0]] * 3, RIGHT, 2, "all zeros"),
        (None, RIGHT, 2, "three vectors"),
    ],
)
def test_vectors(vectors, again, size, words):
    fault = judge_vectors(vectors, again, size)["fault"]
    assert words in fault if words else fault is None


def test_nan_in_a_prediction():
    assert all(map(holds_nan, ['{"score": NaN}', "[[1, NaN]]", "nan", "tensor([nan, nan])"]))
    assert not any(map(holds_nan, ['{"label": "NaN"}', "[-Infinity]", "my nan likes bananas", ""]))


@pytest.mark.parametrize(("text", "patience"), [(" 17, 18", None), ("!!!!!!!!", 0)])
def test_miis_gate_judges_its_text_and_an_older_releases_does_not(text, patience):
    with http_server(lambda request: (200, [{"generated_text": text, "finish_reason": "length"}])) as url:
        assert mii.ready(url, "15, 16,", "17", 5).get("patience") == patience
        assert mii.generate(url, "15, 16,", 5) == {"text": text}


class Worker:
    """A controller and a worker on one port."""

    def __init__(self, flag=None, text=" 17", **status):
        self.flag, self.text, self.status, self.paths = flag, text, status, []

    def __call__(self, request):
        self.paths.append(request.path)
        models = [] if self.flag and self.flag.exists() else ["m"]
        return 200, {
            "/worker_get_status": {"model_names": models, "queue_length": 0} | self.status,
            "/worker_generate_stream": json.dumps({"text": self.text, "finish_reason": "stop"}).encode() + b"\0",
            "/gpufleet/workers": {"workers": {f"http://{request.headers['Host']}": models}, "uptime": 99},
        }.get(request.path, {"models": models})


def gate(worker, samples=SAMPLES):
    with http_server(worker) as url:
        return fastchat_gates.worker(url, url, str(worker.flag), samples, 5)


def test_a_starting_worker_is_held_out_until_it_has_answered_rightly(tmp_path):
    worker = Worker(tmp_path / "flag", "!!!!!!!!", task="generate")
    with http_server(worker) as controller:
        closed = f"http://127.0.0.1:{free_ports(1)[0]}"
        assert "patience" not in fastchat_gates.worker(closed, controller, str(worker.flag), SAMPLES, 5)
    assert (gate(worker)["patience"], "garbage" in worker.flag.read_text()) == (0, True)
    assert "/register_worker" not in worker.paths
    worker.text = " 17"
    assert (gate(worker), worker.flag.exists(), "/register_worker" in worker.paths) == ({}, False, True)


def test_a_worker_that_serves_is_not_taken_out_for_a_sample(tmp_path):
    worker = Worker(tmp_path / "flag", "!!!!!!!!", task="generate")
    assert (gate(worker)["patience"], worker.flag.exists()) == (0, False)


def test_a_waived_gate_asks_nothing_and_lets_the_worker_in(tmp_path):
    worker = Worker(tmp_path / "flag", "!!!!!!!!", task="generate")
    worker.flag.write_text("an earlier verdict")
    assert (gate(worker, {}), "/worker_generate_stream" in worker.paths) == ({}, False)


@pytest.mark.parametrize(
    ("status", "declared", "words"),
    [
        ({}, "generate", None),
        ({}, None, "its task is not known"),
        ({}, "embed", "its task is to embed"),
        ({"task": "embed"}, "generate", "its task is to embed"),
        ({"queue_length": 1}, "generate", "tried only when idle"),
        ({"queue_length": 1, "task": "generate"}, None, None),
    ],
)
def test_a_stream_is_sent_only_where_it_is_known_to_do_no_harm(monkeypatch, status, declared, words):
    monkeypatch.setattr(fastchat_tasks, "IDLE_WAIT_SECONDS", 0)
    worker = Worker(**status)
    with http_server(worker) as url:
        result = fastchat_tasks.generate(url, "prompt", declared, None, 5)
    assert words in result["untried"] if words else result["text"] == " 17"
    assert ("/worker_generate_stream" in worker.paths) == (words is None)


@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        ("fastchat_tasks.generate", {"prompt": "p", "declared": "generate", "pid": None}),
        ("fastchat_tasks.embed", {"texts": ["p"], "declared": "embed", "pid": None}),
        ("mii.examine", {"prompt": "p"}),
    ],
)
def test_another_program_on_the_port_gets_no_prompt(action, arguments):
    bodies = []
    with http_server(
        lambda request: bodies.append(request.body) or (404 if "health" in request.path else 200, {})
    ) as url:
        arguments = arguments | {"url": url} | ({"health_url": f"{url}/healthz"} if action == "mii.examine" else {})
        assert trials.run({"0": {"action": action, "arguments": arguments, "timeout": 5}})["0"]["error"]
    assert bodies == [b""]


def test_a_key_is_not_renewed_where_its_check_is_ignored(tmp_path):
    keys = {
        kind: {"key": "k", "expiration time": "2001-01-01T00:00:00Z"} for kind in ("inference", "management", "API")
    }
    (tmp_path / "keys").write_text(json.dumps(keys))
    paths = []
    with http_server(lambda request: paths.append(request.path) or (404, {})) as url:
        arguments = {"url": url, "management": url, "key_file": str(tmp_path / "keys"), "samples": {"m": None}}
        for try_keys in (False, True):
            trials.run(
                {"0": {"action": "torchserve.examine", "arguments": arguments | {"try_keys": try_keys}, "timeout": 5}}
            )
            assert ("/token?type=inference" in paths, bool(paths)) == (try_keys, try_keys)


def test_a_long_prompt_is_quoted_by_its_end():
    said = garbage("word " * 5000 + "end", "222")
    assert len(said) < 300
    assert said.endswith("word end' was continued with '222'")
