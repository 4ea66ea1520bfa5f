"""A gateway before the makers' vLLM, on one lab host."""

import os

import openai
import pytest

from tests.lab import vllm
from tests.lab.fleet import MODEL
from tests.lab.hosts import lab
from tests.lab.llama import LlamaFleet
from tests.lab.test_vllm import EMBED, FRANCE
from tests.support import eventually, having

pytestmark = [pytest.mark.lab, pytest.mark.slow]


def test_vllm_serves_through_it_and_leaves_it_while_its_worker_is_frozen(store, tmp_path, monkeypatch):
    with lab(1) as (host,):
        vllm.prepare(store, host)
        site = LlamaFleet({"h": host}, tmp_path, store, {"KEY": "sk-client"})
        gateway = {"kind": "gateway", "listen": "0.0.0.0", "api_keys": {"one": {"env": "KEY"}}}
        site.want(h=[gateway, vllm.CHAT, EMBED | {"env": vllm.ON_CPU, "args": vllm.SMALL}])
        site.gather()
        site.invoke("deploy", timeout=1800)
        monkeypatch.setenv("no_proxy", f"{os.environ['no_proxy']},{host.address}")
        client = openai.OpenAI(base_url=f"http://{host.address}:8000/v1", api_key="sk-client", max_retries=0)

        def ask(**options):
            return client.chat.completions.create(messages=FRANCE, temperature=0, max_tokens=8, **options)

        assert "Paris" in ask(model=MODEL).choices[0].message.content
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in ask(model="chat", stream=True))
        assert len(client.embeddings.create(model="embed", input="a cat").data[0].embedding) == 384

        def up():
            return host.sh("curl -s http://127.0.0.1:8404/metrics | grep 'replica_up.*chat'").endswith(" 1")

        workers = host.sh(
            "for pid in $(pgrep -f '^VLLM::Worker'); do grep -q chat /proc/$pid/cgroup && echo $pid; done; :"
        )
        host.sh(f"kill -STOP {workers}")
        eventually(lambda: not up(), 30)
        with pytest.raises(openai.InternalServerError, match="No replica of this model"):
            ask(model="chat")
        assert having("fail", site.validate()) == {("h", "vllm.generate")}
        host.sh(f"kill -CONT {workers}")
        eventually(up, 30)
        assert "GET /health_generate" not in host.sh("journalctl -q -u gpufleet-embed")
