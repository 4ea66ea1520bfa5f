"""Real embedding models on real workers, and what looking at a fleet does to it."""

import copy
import json
import sys

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.lab.fleet import ONE_THREAD
from tests.lab.operator import Operator
from tests.support import eventually, having, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

MODELS = {"mini": "sentence-transformers/all-MiniLM-L6-v2", "e5": "intfloat/e5-small-v2"}
WORKERS = [{"name": name, "model": model, "env": ONE_THREAD} for name, model in MODELS.items()]
PORTS = {"w1": 21002, "mini": 21003, "e5": 21004}
# Of unlike lengths, so that a batch has padding.
TEXTS = ["A cat.", "query: how much protein should a woman eat in a day, according to the guidelines?"]
# As the models' GPUs have it, one text at a time.
REFERENCE = """
import json, sys, torch, transformers
for folder in sys.argv[2:]:
    tokenizer, model = (auto.from_pretrained(folder) for auto in (transformers.AutoTokenizer, transformers.AutoModel))
    means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in json.loads(sys.argv[1])]
    print(json.dumps([(mean / mean.norm()).tolist() for mean in means]))
"""
# Every pooling at once, then a dense layer, on a padded batch. The reference takes one text at a time.
RECIPE = """
import json, pathlib, sys, tempfile, torch
from safetensors.torch import save_file
sys.path.insert(0, "/opt/gpufleet/current/services/mini")
from worker_embedding import Embedder
texts, dense = json.loads(sys.argv[1]), torch.nn.Linear(6 * 384, 8)
flags = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken".split()
steps = {"Transformer": sys.argv[2], "Pooling": "p", "Dense": "d"}
files = {
    "modules.json": [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()],
    "p/config.json": {f"pooling_mode_{flag}": True for flag in flags},
    "d/config.json": {"in_features": 6 * 384, "out_features": 8, "bias": True, "activation_function": "torch.nn.Tanh"},
}
with tempfile.TemporaryDirectory() as folder:
    for name, content in files.items():
        pathlib.Path(folder, name).parent.mkdir(exist_ok=True)
        pathlib.Path(folder, name).write_text(json.dumps(content))
    save_file({f"linear.{name}": value for name, value in dense.state_dict().items()}, f"{folder}/d/model.safetensors")
    embedder = Embedder(folder)
    model, tokenizer = embedder.load_model(folder, {})
for text, served in zip(texts, embedder.embed({"input": texts})["embedding"]):
    states = model(**tokenizer(text, return_tensors="pt"))[0][0]
    places = torch.arange(1.0, len(states) + 1)
    pooled = [states[0], states.amax(0), states.mean(0), states.sum(0) / len(states) ** 0.5]
    right = dense(torch.cat([*pooled, places @ states / places.sum(), states[-1]])).tanh()
    print(embedder.dimensions, torch.allclose(torch.tensor(served), right, atol=1e-4))
"""
VALIDATIONS = """
import json, sys
from gpufleet.cli.context import Context
from gpufleet.cli.validate import examine
context = Context("inventory/gpu.py")
for _ in range(int(sys.argv[1])):
    print(json.dumps([finding.to_json() for finding in examine(context, set(context.checks), False, 60)[0]]))
"""


def folder_of(name):
    return f"/opt/gpufleet/models/{MODELS[name].replace('/', '--')}/main/{MODELS[name].partition('/')[2]}"


@pytest.fixture(scope="module")
def site(shared_fleet):
    """The shared fleet, with two embedding workers whose task the inventory does not give."""
    shared_fleet.settle()
    with shared_fleet.edited() as inventory:
        inventory["one"]["fastchat_workers"] += WORKERS
        shared_fleet.workspace.write(inventory)
        shared_fleet.gather()
        shared_fleet.pyinfra("serve", "-y")
        yield shared_fleet


def vectors(site, name, **options):
    return [entry.embedding for entry in site.client().embeddings.create(model=name, input=TEXTS, **options).data]


def post(site, name, route, body=None):
    url = f"http://{site.one.address}:{PORTS[name]}/{route}"
    return site.one.sh(f"curl -sS -m 60 {url} -d @-", input=body if isinstance(body, str) else json.dumps(body))


def queue(site, name):
    return json.loads(post(site, name, "worker_get_status"))["queue_length"]


def validations(operator, count):
    done = run(
        sys.executable, "-c", VALIDATIONS, count, cwd=operator.workspace.path, env=operator.workspace.env, timeout=1500
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_vectors_are_those_of_transformers_and_outlast_a_restart(site):
    arguments = " ".join([f"'{json.dumps(TEXTS)}'", *map(folder_of, MODELS)])
    references = site.one.sh(f"/opt/gpufleet/current/python - {arguments}", input=REFERENCE, timeout=300).splitlines()
    for name, reference in zip(MODELS, map(json.loads, references), strict=True):
        for encoding in ({}, {"encoding_format": "float"}):  # the client's default is base64
            for served, right in zip(vectors(site, name, **encoding), reference, strict=True):
                assert len(served) == 384
                assert served == pytest.approx(right, abs=1e-5)
    before = vectors(site, "mini")
    site.restart("mini")
    assert vectors(site, "mini") == before
    assert len(site.client().embeddings.create(model="mini", input="word " * 5000).data[0].embedding) == 384


def test_other_poolings_and_dense_layers_follow_the_models_recipe(site):
    command = f"LOGDIR= /opt/gpufleet/current/python -B - '{json.dumps(TEXTS)}' {folder_of('mini')}"
    assert site.one.sh(command, input=RECIPE, timeout=300).splitlines() == ["8 True"] * 2


def test_an_embedding_worker_refuses_to_generate(site):
    with pytest.raises(openai.BadRequestError, match="e5 gives embeddings, and does not generate"):
        site.chat("e5")
    for route in ("worker_generate", "worker_generate_stream"):
        assert json.loads(post(site, "e5", route, {"prompt": "1"}).rstrip("\0"))["error_code"] == 40301


def test_failed_and_abandoned_requests_give_their_slots_back(site):
    routes = {
        "w1": ["worker_generate", "worker_generate_stream", "worker_get_embeddings"],
        "e5": ["worker_get_embeddings"],
    }
    for name, route in [(worker, path) for worker in routes for path in routes[worker]]:
        for body in ({}, "no JSON"):
            assert json.loads(post(site, name, route, body).rstrip("\0"))["error_code"] == 50001
        assert queue(site, name) == 0

    body = json.dumps({"prompt": "1, 2, 3,", "temperature": 0, "max_new_tokens": 4000})
    # Through the host's SSH, since its firewall lets only peers in. Two of the seven have to queue.
    leave = f"curl -s -m 4 http://{site.one.address}:21002/$route -d '{body}' >/dev/null &"
    watch = f"sleep 2; curl -s -X POST http://{site.one.address}:21002/worker_get_status; wait"
    during = site.one.sh(
        f"for route in {'worker_generate worker_generate_stream ' * 3} worker_generate; do {leave} done; {watch}"
    )
    assert json.loads(during)["queue_length"] == 7
    eventually(lambda: queue(site, "w1") == 0, 20)


# A worker has five slots, so one lost in each round shows by the sixth.
@pytest.mark.parametrize("count", [7, pytest.param(50, marks=pytest.mark.slow)])
def test_many_validations_leave_every_service_answering_as_before(site, count):
    def answers():
        key = site.invoke("key", "--service", "classify").stdout.strip()
        ask = f"curl -sS http://127.0.0.1:8080/predictions/sentiment -H 'Authorization: Bearer {key}' -T -"
        return {
            "key": key,
            "prediction": json.loads(site.two.sh(ask, input="What a wonderful day!")),
            "page": site.ctl.sh("curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:7860/"),
            "pids": site.pids(),
            **{
                name: [chunk.choices[0].delta.content for chunk in site.chat(name, max_tokens=8)]
                for name in ("w1", "w2")
            },
            **{name: vectors(site, name) for name in MODELS},
        }

    before = answers()
    rounds = validations(site, count)
    assert len(rounds) == count
    assert [one for findings in rounds for one in findings if one["status"] not in ("pass", "skip")] == []
    assert {("one", "model.embeddings"), ("ctl", "model.embeddings")} <= having("pass", rounds[-1])
    assert [queue(site, name) for name in PORTS] == [0, 0, 0]
    assert answers() == before
    assert "/worker_generate" not in site.one.sh("journalctl -u gpufleet-mini --no-pager")


def test_a_stock_embedding_worker_known_only_by_its_hub_id_is_never_asked_to_generate(site, tmp_path):
    snapshot_download(
        MODELS["e5"], cache_dir=site.two.opt / "hf/hub", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    start = "systemd-run --collect -p DynamicUser=yes -E LOGDIR= -E HF_HOME=/opt/hf -E HF_HUB_OFFLINE=1 -E HOME=/tmp"
    python = "/opt/gpufleet/current/python -m fastchat.serve"
    addresses = "--controller-address http://127.0.0.1:22001 --worker-address http://127.0.0.1:22002"
    status = "curl -s -X POST http://127.0.0.1:22002/worker_get_status"
    operator = Operator(tmp_path)
    services = {
        "fastchat_controller": {"port": 22001},
        "fastchat_workers": [{"name": "e", "model": MODELS["e5"], "port": 22002}],
    }
    operator.workspace.write({"old": site.two.ssh_data() | {"managed": False, "device": "cpu"} | services})
    try:
        site.two.sh(f"{start} -u stock-controller {python}.controller --host 127.0.0.1 --port 22001")
        worker = f"{python}.model_worker --host 127.0.0.1 --port 22002 {addresses} --device cpu"
        site.two.sh(f"{start} -u stock-worker {worker} --model-path {MODELS['e5']}")
        eventually(lambda: site.two.sh(status, status=None), 180)
        for findings in validations(operator, 6):  # it has five slots
            said = {one["check"]: f"{one['status']}: {one['message']}" for one in findings}
            assert said["fastchat.generate"] == "skip: e: its task is to embed"
            assert said["model.embeddings"].startswith("pass: e gives vectors of 384 values")
        assert json.loads(site.two.sh(status))["queue_length"] == 0
    finally:
        site.two.sh("systemctl stop stock-worker stock-controller; rm -r /opt/hf", status=None)


def test_a_model_that_would_get_random_weights_is_refused(site):
    inventory, path = copy.deepcopy(site.inventory), site.workspace.path / "inventory/gpu.py"
    inventory["one"]["fastchat_workers"] += [*WORKERS, WORKERS[0] | {"name": "wrong", "task": "generate"}]
    kept = path.read_text()
    try:
        site.workspace.write(inventory)
        said = site.pyinfra("serve", "-y", "--limit", "one", status=1).text
    finally:
        path.write_text(kept)
    assert "as BertLMHeadModel, 6 of its weights would be newly initialised" in said
    assert "Set `task` to what the model is made for" in said
    assert "It is rolled back" in said
