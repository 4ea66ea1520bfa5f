"""The real openai client before FastChat's real parts, on loopback. Answers are compared with those of transformers."""

import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest

from tests.lab.fastchat_parts import parts_in, post
from tests.own_code import like_chatglm3
from tests.support import eventually, free_ports, http_server

pytestmark = [pytest.mark.lab, pytest.mark.stack, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


FRANCE = [said("user", "What is the capital of France?")]
HI = [said("user", "Hi")]
STORY = [said("user", "Write a very long story about a dragon.")]
# Each with its limit. With none, an answer may fill the context.
CHATS = {
    "smollm": [
        (FRANCE, 20),
        (
            [said("system", "Be brief."), said("system", "Be\nkind."), *HI, said("assistant", ""), said("user", "猫?")],
            3,
        ),
        ([said("user", "Repeat: from . import a")], 12),
    ],
    "tiny": [([said("user", "Hi", name="ada"), said("assistant", "Hello"), *FRANCE], 6), (HI, None)],
}
OWN = "the model's own chat template"
CHOICES = [
    ({"name": "org/unheard-of"}, OWN),
    ({"name": "org/prompt-helper"}, OWN),
    ({"name": "/home/robin/mine"}, OWN),
    ({"name": "Qwen/Qwen2.5-7B-Instruct", "kind": "qwen2"}, OWN),
    ({"name": "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "kind": "qwen2"}, OWN),
    ({"name": "tiiuae/Falcon3-7B-Instruct"}, OWN),
    ({"name": "allenai/Llama-3.1-Tulu-3-8B", "vocabulary": 128264}, OWN),
    ({"name": "lmsys/vicuna-7b-v1.5"}, "FastChat's template vicuna_v1.1, and not the model's own"),
    ({"name": "01-ai/Yi-34B-Chat"}, "FastChat's template Yi-34b-chat, and not the model's own"),
    ({"name": "THUDM/chatglm3-6b", "kind": "chatglm"}, "FastChat's template chatglm3, and not the model's own"),
    (
        {"name": "baichuan-inc/Baichuan2-13B-Chat", "kind": "baichuan"},
        "FastChat's template baichuan2-chat, and not the model's own",
    ),
    ({"name": "org/base", "own": None}, "FastChat's template zero_shot, since the model has none"),
    ({"name": "org/unheard-of", "named": True}, "FastChat's template zero_shot"),
    ({"name": "lmsys/vicuna-7b-v1.5", "named": True, "required": True}, OWN),
]
FAULTS = [
    ({"name": "org/m", "own": "{% if %}"}, "fails on a plain question (TemplateSyntaxError"),
    ({"name": "org/m", "own": "{{ messages[0].content[0].text }}"}, "leaves out a plain question"),
    ({"name": "org/m", "own": None, "required": True}, "the model has no chat template. Set conv_template"),
]


@pytest.fixture(scope="module")
def parts(tmp_path_factory, store):
    """SmolLM2, and a tiny model on three workers. `stock` is FastChat's own, and `pair` names it and `tiny`."""
    with parts_in(tmp_path_factory.mktemp("parts"), store) as started:
        started.start_worker("smollm", started.smollm, "smollm,org/smollm")
        tiny = started.folder / "prompt-helper"  # FastChat takes it for MPT
        asked = json.dumps(CHATS | {"choices": [one for one, _ in CHOICES + FAULTS]})
        started.right = started.script(Path(__file__).with_name("chat_references.py"), started.smollm, tiny, asked)
        started.start_worker("tiny", tiny, "tiny,pair")
        (started.folder / "plain").symlink_to(tiny)
        started.start_worker("stock", "plain", "stock,pair", "--conv-template", "llama-2", stock="model_worker")
        started.start_worker("named", "plain", "named", "--conv-template", "llama-2")
        started.wait_for("smollm", "tiny", "stock", "named")
        yield started


def chat(parts, model="tiny", messages=HI, **options):
    options = {"temperature": 0, "max_tokens": 4} | options
    return parts.client().chat.completions.create(model=model, messages=messages, **options)


def text_of(answer):
    return answer.choices[0].message.content


def queue(parts, name):
    return post(f"{parts.urls[name]}/worker_get_status")["queue_length"]


@pytest.mark.parametrize(("model", "number"), [(model, n) for model in CHATS for n in range(len(CHATS[model]))])
def test_prompt_answer_and_usage_are_those_of_transformers(parts, model, number):
    (messages, limit), right = CHATS[model][number], parts.right[model][number]
    params = post(f"{parts.urls[model]}/gpufleet/prompt", {"messages": messages})["params"]
    echoed = post(f"{parts.urls[model]}/worker_generate", params | {"echo": True, "logprobs": 0, "max_new_tokens": 1})
    assert echoed["logprobs"]["tokens"][:-1] == right["prompt"]
    answer = chat(parts, model, messages, max_tokens=limit)
    assert text_of(answer) == right["text"]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(right["prompt"]), right["tokens"])


def test_whose_template_a_model_gets(parts):
    found = parts.right["choices"]
    assert [one["template"] for one in found[: len(CHOICES)]] == [template for _, template in CHOICES]
    for one in found[: len(CHOICES)]:
        assert (one["prompt"] == "<|im_start|>user: Hi<end_of_turn>assistant:") == (one["template"] == OWN)
    for one, (_, fault) in zip(found[len(CHOICES) :], FAULTS, strict=True):
        assert fault in one["fault"]
    assert f"chats are prompted by {OWN}" in parts.log("smollm")


@pytest.mark.parametrize("token", [2, 500, 49152], ids=["the tokenizer's", "generation_config's", "the template's"])
def test_each_end_token_ends_an_answer_and_is_not_shown(parts, token):
    choice = chat(parts, logit_bias={str(token): 100}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_todays_forms_of_a_chat(parts):
    def texts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    messages = [said("developer", texts("Be brief.")), said("system", texts("Be", "kind.")), said("user", texts("Hi"))]
    messages += [said("assistant", None), said("user", "猫?")]
    hints = {"tool_choice": "none", "tools": TOOLS, "response_format": {"type": "text"}, "user": "u", "stop": None}
    answer = chat(parts, "smollm", messages, max_tokens=None, max_completion_tokens=3, n=None, **hints)
    right = parts.right["smollm"][1]
    assert (text_of(answer), answer.usage.prompt_tokens) == (right["text"], len(right["prompt"]))
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (3, "length")


def test_the_clients_stream_helper_gathers_the_same_answer(parts):
    options = {"model": "smollm", "messages": FRANCE, "temperature": 0, "stream_options": {"include_usage": True}}
    with parts.client().chat.completions.stream(**options) as stream:
        answer, right = stream.get_final_completion(), parts.right["smollm"][0]
    assert (text_of(answer), answer.choices[0].finish_reason) == ("The capital of France is Paris.", "stop")
    assert answer.usage.total_tokens == len(right["prompt"]) + right["tokens"] == 45


def test_a_seed_repeats_whatever_else_runs_and_choices_differ(parts):
    def sampled(seed):
        answer = chat(parts, seed=seed, n=2, temperature=2, max_tokens=12)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
            len(parts.right["tiny"][1]["prompt"]),
            24,
        )
        return tuple(choice.message.content for choice in answer.choices)

    with ThreadPoolExecutor() as pool:
        first, other, again = pool.map(sampled, [7, -100, 7])
    assert first == again
    assert len({*first, *other}) == 4


def test_penalties_and_stops(parts):
    def counted(**options):
        create = parts.client().completions.create
        return create(model="smollm", prompt="1, 2, 3,", temperature=0, max_tokens=18, **options).choices[0]

    assert counted().text == counted(seed=1, stop="").text == " 4, 5, 6, 7, 8, 9,"
    assert counted(frequency_penalty=2, presence_penalty=2).text.count(",") < 6
    stopped = chat(parts, "smollm", FRANCE, max_tokens=20, stop=[" of", " capital"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("The", "stop")


def test_streamed_completions_are_the_whole_ones(parts):
    options = {"model": "tiny", "prompt": ["a", "b c"], "n": 2, "temperature": 0, "max_tokens": 5, "logprobs": 1}
    whole = parts.client().completions.create(**options)
    *chunks, last = parts.client().completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert (len(whole.choices), last.usage) == (4, whole.usage)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [one for piece in pieces for one in piece.logprobs.token_logprobs] == choice.logprobs.token_logprobs
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"tools": TOOLS}, "tools", "cannot call tools"),
        ({"tools": TOOLS, "tool_choice": "auto"}, "tools", "cannot call tools"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice", "cannot call tools"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "tool_choice", "cannot call tools"),
        ({"functions": [TOOLS[0]["function"]]}, "functions", "cannot call tools"),
        ({"messages": [*HI, said("assistant", None, tool_calls=[CALL])]}, "messages", "cannot call tools"),
        ({"messages": [*HI, said("tool", "21", tool_call_id="1")]}, "messages", "cannot call tools"),
        ({"response_format": {"type": "json_object"}}, "response_format", "cannot hold an answer to JSON"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "response_format", "a schema"),
        ({"messages": [said("user", [IMAGE])]}, "messages", "only text. Leave out the part of type 'image_url'"),
        ({"messages": [said("user", [{"type": "input_audio"}])]}, "messages", "only text"),
        ({"modalities": ["text", "audio"]}, "modalities", "only text"),
        ({"logprobs": True}, "logprobs", "gives none for a chat"),
        ({"web_search_options": {}}, "web_search_options", "cannot search"),
        ({"messages": [said("developer", "Be brief."), *HI]}, None, "System role not supported"),
        ({"messages": HI * 2}, None, "Roles must alternate"),
        ({"messages": [said("user", "word " * 60)]}, "messages", "maximum context length is 64 tokens"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [said("robot", "Hi")]}, "messages[0].role", "'user'"),
        ({"messages": [said("user", None)]}, "messages[0].content", "string"),
        ({"messages": [said("user", ["Hi"])]}, "messages[0].content", "Each part must be"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "greater than or equal to 1"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"n": 10**6}, "n", "128"),
        ({"model": "stock", "seed": 1}, "seed", "does not support it"),
    ],
)
def test_a_chat_is_refused_with_the_reason(parts, options, param, words, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(parts, **options, stream=stream)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")
    assert words in refused.value.body["message"]


def test_other_calls_are_answered_or_refused(parts):
    client = parts.client()
    assert [model.id for model in client.models.list()] == ["named", "org/smollm", "pair", "smollm", "stock", "tiny"]
    assert client.models.retrieve("org/smollm").id == "org/smollm"
    vectors = [
        client.embeddings.create(model="tiny", input=["a"] * 5, **options).data[4].embedding
        for options in ({}, {"encoding_format": "float", "dimensions": 16})
    ]
    assert (len(vectors[0]), vectors[0]) == (16, vectors[1])
    checked = post(
        f"{parts.urls['api']}/api/v1/token_check", {"prompts": [{"model": "tiny", "prompt": "a", "max_tokens": 63}]}
    )
    assert checked == {"prompts": [{"fits": False, "tokenCount": 2, "contextLength": 64}]}
    schema = pydantic.create_model("City", name=str)
    for call, words in [
        (lambda: client.chat.completions.parse(model="tiny", messages=HI, response_format=schema), "a schema"),
        (lambda: client.responses.create(model="tiny", input="Hi"), "no Responses API"),
        (lambda: client.embeddings.create(model="tiny", input="a", dimensions=8), "tiny gives 16"),
        (lambda: client.embeddings.create(model="tiny", input=[[1, 2]]), "no token ids"),
        (lambda: client.embeddings.create(model="tiny", input=[]), "at least 1"),
        (lambda: client.embeddings.create(model="tiny", input=""), "an empty text"),
        (lambda: client.completions.create(model="smollm", prompt=""), "needs some text"),
        (lambda: client.completions.create(model="tiny", prompt="a", suffix="b"), "the middle"),
        (lambda: chat(parts, extra_body={"json_schema": {}}), "a schema"),
        (lambda: chat(parts, extra_body={"min_p": 0.1}), "Use top_p"),
        (lambda: client.completions.create(model="tiny", prompt="a", logprobs=5), "no alternative tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            call()
    for call, words in [
        (lambda: chat(parts, "nope"), "These do: named, org/smollm"),
        (lambda: client.models.retrieve("nope"), "does not exist"),
        (lambda: client.moderations.create(input="a"), "FastChat serves /v1/chat/completions"),
    ]:
        with pytest.raises(openai.NotFoundError, match=words):
            call()


@pytest.mark.parametrize("route", ["v1/chat/completions", "v1/completions", "v1/embeddings", "api/v1/token_check"])
def test_a_malformed_body_gets_400(parts, route):
    half = rb'{"model": "tiny", "prompt": "\ud83d", "input": "\ud83d", "messages": "\ud83d"}'
    for body in (b"", b"{", b"[]", b"{}", b"\xff", b"[" * 100_000, half, b'{"messages": [7], "model": {}}'):
        request = urllib.request.Request(f"{parts.urls['api']}/{route}", body, {"Content-Type": "application/json"})
        with pytest.raises(urllib.error.HTTPError) as refused:
            urllib.request.urlopen(request, timeout=60)
        assert (refused.value.code, json.load(refused.value)["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("model", ["named", "stock"])
def test_a_conv_template_wins_also_on_a_stock_worker(parts, model):
    messages = [said("developer", "A"), said("system", "B"), said("user", [{"type": "text", "text": "C"}]), *HI]
    prompt = "[INST] <<SYS>>\nA\n\nB\n<</SYS>>\n\nC\n\nHi [/INST]"
    right = parts.client().completions.create(model=model, prompt=prompt, temperature=0, max_tokens=4)
    answer = chat(parts, model, messages)
    assert (text_of(answer), answer.usage) == (right.choices[0].text, right.usage)


def test_a_stock_api_still_gets_answers_from_our_workers(parts):
    parts.start("old", "api", "--controller-address", parts.urls["controller"], stock="openai_api_server")
    parts.wait_for("old")
    client = parts.client("old")
    assert "smollm" in [model.id for model in client.models.list()]
    assert (
        client.completions.create(model="smollm", prompt="1, 2,", temperature=0, max_tokens=2).choices[0].text == " 3"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_generation(parts, stream):
    options = {"max_tokens": 8000, "logit_bias": {"2": -100}}
    if stream:
        with chat(parts, "smollm", STORY, stream=True, **options):
            assert queue(parts, "smollm") == 1
    else:
        with pytest.raises(openai.APITimeoutError):
            chat(parts, "smollm", STORY, timeout=1, **options)
    eventually(lambda: queue(parts, "smollm") == 0, 60)


def register(parts, url, *models, queued=0):
    status = {"model_names": models, "speed": 1, "queue_length": queued}
    body = {"worker_name": url, "check_heart_beat": False, "worker_status": status}
    post(f"{parts.urls['controller']}/register_worker", body)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_whose_worker_dies_before_its_first_token_goes_to_another(parts, stream):
    asked = []

    def dying(request):
        """The real worker, up to the generation."""
        if "generate" not in request.path:
            return 200, post(parts.urls["tiny"] + request.path, json.loads(request.body or "null"))
        asked.append(request.path)
        return None

    with http_server(dying) as url:
        register(parts, url, "tiny", queued=-100)  # so that it is picked first
        answer = chat(parts, stream=stream)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in answer) if stream else text_of(answer)
        register(parts, url)
    assert (len(asked), text) == (1, text_of(chat(parts)))


def test_a_frozen_worker_is_passed_over_and_comes_back(parts):
    process, url = parts.processes["tiny"], parts.urls["tiny"]
    register(parts, url, "tiny", "pair", queued=-100)
    with ThreadPoolExecutor() as pool:
        process.send_signal(signal.SIGSTOP)
        try:
            assert text_of(chat(parts, "pair")) == text_of(chat(parts, "stock"))
            eventually(lambda: url not in parts.registry()["workers"], 30)
            assert "tiny" not in [model.id for model in parts.client().models.list()]
            waiting = pool.submit(chat, parts)  # it is that model's only worker
            eventually(lambda: parts.log("api").count(f"Get status fails: {url}") == 2, 30)
        finally:
            process.send_signal(signal.SIGCONT)
        assert text_of(waiting.result())
    eventually(lambda: url in parts.registry()["workers"], 30)
    assert "health" not in parts.log("tiny")


def test_a_worker_that_is_held_out_gets_no_request_while_it_is_still_listed(parts):
    flag, before = parts.folder / "tiny.draining", parts.log("tiny").count("/gpufleet/prompt")
    register(parts, parts.urls["tiny"], "tiny", "pair", queued=-100)
    flag.touch()
    try:
        assert text_of(chat(parts, "pair")) == text_of(chat(parts, "stock"))
    finally:
        flag.unlink()
    assert parts.log("tiny").count("/gpufleet/prompt") == before


def test_checks_do_not_undo_a_drain(parts):
    url = parts.urls["stock"]
    register(parts, url)
    before = parts.log("stock").count("?health")
    eventually(lambda: parts.log("stock").count("?health") > before, 30)
    assert parts.registry()["workers"][url] == []
    post(f"{parts.urls['controller']}/refresh_all_workers")
    assert parts.registry()["workers"][url] == ["stock", "pair"]


def test_five_hundred_dead_workers_leave_the_list_and_the_living_stay(parts):
    (port,) = free_ports(1)
    dead = {f"http://127.0.0.1:{port}/{number}" for number in range(500)}
    for url in dead:
        register(parts, url, "crowd")
    eventually(lambda: dead <= parts.registry()["silent"].keys(), 30)
    assert parts.urls["tiny"] in parts.registry()["workers"]
    post(f"{parts.urls['controller']}/refresh_all_workers")
    assert not dead & parts.registry()["silent"].keys()


def test_chatglm3_continues_a_text_too_and_ends_as_others_do(parts, monkeypatch):
    folder = parts.folder / "chatglm3-tiny"
    folder.mkdir()
    for name, content in like_chatglm3().items():
        (folder / name).write_bytes(content)
    monkeypatch.setenv("HF_MODULES_CACHE", str(parts.folder / "modules"))
    parts.start_worker("glm", folder, "glm")
    parts.wait_for("glm")

    def continued(prompt, **options):
        stream = parts.client().completions.create(model="glm", prompt=prompt, temperature=0, stream=True, **options)
        choices = [chunk.choices[0] for chunk in stream]
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    assert [continued("abc", max_tokens=3), continued("abc", stop="fg"), continued("vw")] == [
        ("def", "length"),
        ("de", "stop"),
        ("xyz", "stop"),
    ]
    assert text_of(chat(parts, "glm", [said("user", "ABC")])) == "defg"
    parts.kill("glm")


def test_a_killed_replica_costs_no_request(parts):
    """Last, since the workers do not come back."""
    url = parts.urls["tiny"]
    register(parts, url, "tiny", "pair", queued=-100)
    parts.kill("tiny")
    assert {text_of(chat(parts, "pair")) for _ in range(5)} == {text_of(chat(parts, "stock"))}
    eventually(lambda: url not in parts.registry()["workers"], 30)
    assert "tiny" not in post(f"{parts.urls['controller']}/list_models")["models"]
    with pytest.raises(openai.InternalServerError, match="No worker of the model 'tiny' is available") as refused:
        chat(parts)
    assert refused.value.status_code == 503

    stream = chat(parts, "smollm", STORY, max_tokens=8000, logit_bias={"2": -100}, stream=True)
    parts.kill("smollm")
    with pytest.raises(openai.APIError, match="connection to the model's worker broke"):
        list(stream)
    parts.kill("controller")
    with pytest.raises(openai.InternalServerError, match=r"503.*cannot reach its controller"):
        chat(parts, "stock")
    assert "Traceback" not in parts.log("api") + parts.log("controller")
