"""Hosts as people type them. Nothing here connects."""

import pytest

from gpufleet.errors import UsageError
from gpufleet.snapshot.host import Listener
from gpufleet.survey.servers import servers_of
from gpufleet.survey.targets import expand, ssh_data
from tests.fakes import bare


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("gpu-[08-10]", "gpu-08 gpu-09 gpu-10"),
        ("ada@n[1:2]:2222", "ada@n1:2222 ada@n2:2222"),
        ("h2,h3, h2", "h2 h3"),
        ("n[1,9-10],@local", "n1 n9 n10 @local"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("[::1]:22", "[::1]:22"),
    ],
)
def test_ranges_and_lists(words, names):
    assert expand(words.split()) == names.split()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("alias_1.example", ("alias_1.example",)),
        ("ada@h:2222", ("h", "ada", 2222)),
        ("ssh://ada@corp@h:2222", ("h", "ada@corp", 2222)),
        ("root@::1", ("::1", "root")),
        ("ssh://[::1]:22", ("::1", 22)),
        ("@local", ()),
    ],
)
def test_what_ssh_takes(name, data):
    assert tuple(ssh_data(name).values()) == data


@pytest.mark.parametrize(
    "word",
    [
        "-oProxyCommand=x",
        "inventory/gpu.py",
        "@docker/x",
        "h:0",
        "h:99999",
        "a b",
        "h:x",
        ",",
        "n[3-1]",
        "n[a-c]",
        "n[1-999999999]",
        "n[1",
        "[1]" * 5000,
    ],
    ids=lambda word: word[:20],
)
def test_what_is_no_host_is_refused(word):
    with pytest.raises(UsageError, match="fix: "):
        list(map(ssh_data, expand([word])))


@pytest.mark.parametrize(
    ("command", "seen"),
    [
        ("/v/bin/python3 /v/bin/vllm serve org/m --api-key hush", ("vLLM", "org/m")),
        ("python -u -m vllm.entrypoints.openai.api_server --model=org/m", ("vLLM", "org/m")),
        ("./llama-server -m m.gguf", ("llama.cpp", "m.gguf")),
        ("python3 -m fastchat.serve.model_worker --model-path org/m", ("FastChat", "org/m")),
        ("python -m sglang.launch_server --model-path s3://ada:hush@b/m", ("SGLang", "s3://***@b/m")),
        ("java -cp x org.pytorch.serve.ModelServer --python p", ("TorchServe", None)),
        ("/usr/local/bin/ollama serve", ("Ollama", None)),
        ("python -m http.server --directory vllm", None),
        ("code-server /home/ada/vllm", None),
    ],
)
def test_servers_are_known_by_their_commands_and_show_no_secret(command, seen):
    listeners = [Listener(address=one, port=8000, uid=0, pid=7, command=command.split()) for one in ("0.0.0.0", "::")]
    assert [(one.engine, one.model) for one in servers_of(bare(listeners=listeners))] == ([seen] if seen else [])


def test_of_a_servers_ports_the_one_for_clients_is_shown():
    command = ["java", "org.pytorch.serve.ModelServer"]
    listeners = [Listener(address="127.0.0.1", port=port, uid=0, pid=7, command=command) for port in (7070, 8081, 8080)]
    assert [one.port for one in servers_of(bare(listeners=listeners))] == [8080]
