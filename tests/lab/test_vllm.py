"""The makers' vLLM serves on two lab hosts with no route out, through the tests' plugin for CPUs.

`card` has the simulated driver and systemd, and chats behind a key. `cpu` has supervisord, and embeds. A start takes a
minute, so the tests that end a service come last.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import openai
import pytest

from tests.lab import gpus, vllm
from tests.lab.fleet import API_KEY, MODEL
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import eventually, having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

EMBED = {"kind": "vllm", "name": "embed", "model": "sentence-transformers/all-MiniLM-L6-v2"}
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
# An answer under a grammar could otherwise be blanks to its end.
COMPACT = ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
OTHERS = "/dev/shm/psm_of_another_program"
PARTS = {"launcher": "start_vllm.py", "server": r"python \S+/bin/vllm", "worker": "VLLM::Worker", "all": "."}


class Site(Operator):
    def __init__(self, folder, hosts, store):
        super().__init__(folder, env={"KEY": API_KEY})
        self.hosts, self.bundle = dict(zip(("card", "cpu"), hosts, strict=True)), str(store.bundle)
        vllm.prepare(store, hosts[0], on_gpus=True)
        vllm.prepare(store, hosts[1])
        gpus.simulate(hosts[0], gpus.machine("580.95.05", "H100", "H100"), for_torch=True)
        os.environ["no_proxy"] += "".join(f",{host.address}" for host in hosts)
        self.write()
        self.gather()
        self.invoke("deploy", timeout=1800)

    def write(self, service=(), **changes):
        """`service` changes both services, and the others the host of their name."""
        chat = vllm.CHAT | {"gpus": [1], "args": [*vllm.SMALL, *TOOLS, *COMPACT]}
        embed = EMBED | {"env": vllm.ON_CPU, "args": vllm.SMALL}
        hosts = {"card": ({"ignore_checks": ["gpu.ids"]}, chat)}  # it runs on none of the GPUs that it is given
        hosts["cpu"] = {"device": "cpu", "service_manager": "supervisor"}, embed
        self.workspace.write(
            {
                name: {
                    **self.hosts[name].ssh_data(),
                    "bundle": self.bundle,
                    "serve": [one | {"listen": self.hosts[name].address, "api_key": {"env": "KEY"}} | dict(service)],
                    **data,
                    **changes.get(name, {}),
                }
                for name, (data, one) in hosts.items()
            }
        )

    def call(self, name, method, path, authorization=None):
        with closing(HTTPConnection(self.hosts[name].address, 8100, timeout=60)) as connection:
            connection.request(method, path, headers={"Authorization": authorization} if authorization else {})
            response = connection.getresponse()
            return response.status, response.read()

    def is_up(self, name):
        with suppress(ConnectionError):
            return self.call(name, "GET", "/health")[0] == 200

    def client(self, name="card", key=API_KEY):
        url = f"http://{self.hosts[name].address}:8100/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=300)

    def chat(self, **options):
        return self.client().chat.completions.create(**{"model": MODEL, "messages": FRANCE, "temperature": 0} | options)

    def pids(self, name, part="all"):
        listing = self.hosts[name].run("ps -u gpufleet -o pid=,args=", status=None).stdout
        return {line.split()[0] for line in listing.splitlines() if re.search(PARTS[part], line)}

    def segments(self, name):
        return set(self.hosts[name].sh("find /dev/shm -type f").split()) - {OTHERS}

    @contextmanager
    def leaving_nothing(self, name):
        """What it has at first must go, and the shared memory of another program of its user must not."""
        pids, segments = self.pids(name), self.segments(name)
        assert self.pids(name, "worker")
        assert [path for path in segments if "psm_" in path]
        self.hosts[name].sh(f"install -o gpufleet /dev/null {OTHERS}")
        yield
        eventually(lambda: not (pids & self.pids(name) or segments & self.segments(name)), 60)
        self.hosts[name].sh(f"test -e {OTHERS}")


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, store):
    with lab(2) as hosts:
        yield Site(tmp_path_factory.mktemp("workspace"), hosts, store)


@pytest.fixture
def site(deployed):
    deployed.write()
    return deployed


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of completions
def test_it_chats_streams_and_completes(site):
    assert {model.id for model in site.client().models.list()} == {"chat", MODEL}
    assert "Paris" in site.chat(max_tokens=12).choices[0].message.content
    chunks = list(site.chat(stream=True, stream_options={"include_usage": True}, max_tokens=12))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens > 3) == ("stop", True)
    counted = site.client().completions.create(model="chat", prompt="1, 2, 3, 4,", temperature=0, max_tokens=2)
    assert counted.choices[0].text == " 5"
    with pytest.raises(openai.NotFoundError):
        site.chat(model="another")


def test_it_calls_a_tool_and_follows_a_schema(site):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
    for choice in ({"type": "function", "function": {"name": "weather"}}, "required"):
        answer = site.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=80)
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CITY}}
    assert json.loads(site.chat(response_format=schema, max_tokens=30).choices[0].message.content) == {"city": "Paris"}


def test_it_embeds(site):
    texts = ["A dog runs in the park.", "The puppy is running outside.", "Interest rates rose again."]
    dog, puppy, rates = (one.embedding for one in site.client("cpu").embeddings.create(model="embed", input=texts).data)
    like, unlike = (sum(a * b for a, b in zip(dog, other, strict=True)) for other in (puppy, rates))
    assert len(dog) == 384
    assert like > unlike + 0.3


@pytest.mark.parametrize(("name", "known"), [("card", "/invocations"), ("cpu", "/pooling")])
def test_every_route_needs_the_key_but_health_and_metrics(site, name, known):
    routes = json.loads(site.call(name, "GET", "/openapi.json", f"Bearer {API_KEY}")[1])["paths"]
    assert {known, "/health_generate"} <= routes.keys()
    calls = [(method.upper(), path) for path in routes for method in routes[path]]
    for sent in (None, "Bearer", f"Bearer {API_KEY}x"):
        statuses = {call: site.call(name, *call, sent)[0] for call in [*calls, ("GET", "/docs"), ("GET", "/metrics")]}
        passed = {path: status for (_, path), status in statuses.items() if status != 401}
        assert passed == {"/health": 200, "/metrics": 200}
    with pytest.raises(openai.AuthenticationError):
        site.client(name, "wrong").models.list()


def test_it_shows_its_key_nowhere_and_opens_one_port(site):
    for name, host in site.hosts.items():
        shown = host.sh("ps axeww; cat /opt/gpufleet/current/*.json")
        assert API_KEY not in shown + site.invoke("logs", "--limit", name, "--lines", "2000").text
        ports = [line.split()[3] for line in host.sh("ss -Hltn").splitlines()]
        assert [one for one in ports if not re.match(r"127\.|.*:22$", one)] == [f"{host.address}:8100"]


def test_it_validates_and_a_second_deploy_leaves_it_alone(site):
    before = {name: site.pids(name) for name in site.hosts}
    assert {("card", "vllm.generate"), ("cpu", "model.embeddings")} <= having("pass", site.assert_healthy())
    site.invoke("deploy")
    assert {name: site.pids(name) for name in site.hosts} == before


def test_bad_args_are_refused_before_anything_stops(site):
    before = site.pids("card")
    site.write({"args": [*vllm.SMALL, *TOOLS[:2], "hermez"]})
    output = site.invoke("deploy", "--limit", "card", status=1).text
    assert "chat: vLLM refuses its settings: --tool-call-parser hermez is none of" in output
    assert "Traceback" not in output
    assert site.pids("card") == before


@pytest.mark.parametrize(("name", "check"), [("card", "vllm.generate"), ("cpu", "model.embeddings")])
def test_a_frozen_worker_fails_though_health_answers(site, name, check):
    site.write({"sample": vllm.CHAT["sample"] | {"timeout": 5}})
    assert site.call(name, "GET", "/health_generate", f"Bearer {API_KEY}")[0] == 200
    (worker,) = site.pids(name, "worker")
    site.hosts[name].sh(f"kill -STOP {worker}")
    try:
        assert site.call(name, "GET", "/health")[0] == 200
        assert site.call(name, "GET", "/health_generate?timeout_s=1", f"Bearer {API_KEY}")[0] == 503  # a gateway's page
        site.the_failure(name, check, "--limit", name)
    finally:
        site.hosts[name].sh(f"kill -CONT {worker}")


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_whichever_part_is_killed_nothing_is_left_and_it_serves_again(site, part):
    with site.leaving_nothing("card"), site.leaving_nothing("cpu"):
        for name, host in site.hosts.items():
            host.sh(f"kill -9 {' '.join(site.pids(name, part))}")
    eventually(lambda: all(map(site.is_up, site.hosts)), 900)
    assert "Paris" in site.chat(max_tokens=12).choices[0].message.content
    assert site.client("cpu").embeddings.create(model="embed", input="a").data


@pytest.mark.slow
def test_a_start_that_fails_shows_vllms_own_cause_and_is_rolled_back(site):
    site.write({"args": [*vllm.SMALL[:-1], "1M", "--max-model-len", "4096"]}, card={"ignore_checks": ["gpu.memory"]})
    output = site.invoke("deploy", "--limit", "card", status=1, timeout=1800).text
    assert "gpu.memory: the weights and the working memory use up vLLM's share" in output, output
    assert "Its first error: ValueError: No available memory for the cache" in output, output
    assert "Paris" in site.chat(max_tokens=12).choices[0].message.content


def test_a_stream_ends_before_it_is_stopped_and_nothing_is_left(site):
    stream = site.chat(stream=True, max_tokens=150, extra_body={"ignore_eos": True})
    next(stream)
    site.write(card={"maintenance": True})
    with site.leaving_nothing("card"), ThreadPoolExecutor() as pool:
        rest = pool.submit(list, stream)
        with site.running("invoke", "deploy", "--limit", "card", until="draining") as deploy:
            assert not rest.done()
            assert deploy.wait(600) == 0
        assert rest.result()[-1].choices[0].finish_reason == "length"
    assert not site.pids("card")


def test_what_a_killed_launcher_leaves_is_cleared_under_supervisord(site):
    with site.leaving_nothing("cpu"):
        site.hosts["cpu"].sh(f"kill -9 {' '.join(site.pids('cpu', 'launcher'))}")
    site.write(cpu={"maintenance": True})
    site.invoke("deploy", "--limit", "cpu")
    assert (site.pids("cpu"), site.segments("cpu")) == (set(), set())


@pytest.mark.slow
def test_two_ranks_share_one_model(store, tmp_path):
    """SmolLM2's nine heads do not divide, and the plugin lacks GPT-2's own activation."""
    args = [*vllm.SMALL, "--hf-overrides", '{"activation_function": "gelu_pytorch_tanh"}']
    pair = {"kind": "vllm", "name": "pair", "model": "distilbert/distilgpt2", "gpu_count": 2, "env": vllm.ON_CPU}
    with lab(1) as (host,):
        vllm.prepare(store, host, on_gpus=True)
        gpus.simulate(host, gpus.machine("580.95.05", "H100", "H100"), for_torch=True)
        site = Operator(tmp_path)
        data = {"ignore_checks": ["gpu.ids"], "bundle": str(store.bundle), "serve": [pair | {"args": args}]}
        site.workspace.write({"h": host.ssh_data() | data})
        site.gather()
        site.invoke("deploy", timeout=1800)
        assert ("h", "vllm.generate") in having("pass", site.assert_healthy())
        assert re.findall(r"VLLM::Worker_TP\d", host.sh("ps -eo args --sort args")) == [
            "VLLM::Worker_TP0",
            "VLLM::Worker_TP1",
        ]
