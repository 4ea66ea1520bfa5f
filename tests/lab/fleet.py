"""Three lab hosts that really serve: a controller with the API and web UI, a worker, and a worker with TorchServe."""

import copy
import json
import os
import zipfile
from contextlib import contextmanager

import openai

from tests.lab.operator import Operator

API_KEY = "marker-api-key-5d1c"
MODEL = "SmolLM2-135M-Instruct"
SMOLLM = {"model": f"HuggingFaceTB/{MODEL}", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
SENTIMENT = {
    "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "handler": "models/text_classifier.py",
    "sample": {"text": "What a wonderful day!", "expect": "POSITIVE"},
}
# Torch's threads spin while they wait for each other, which is very slow on cores that other tests share.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# These JVMs live for minutes, so their optimising compiler costs more than it gains.
BRIEF_JVM = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
# The model ends this one after two tokens. The default sample takes twelve, at every deploy and validation.
BRIEF_SAMPLE = {"prompt": "2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 =", "expect": "4"}
ECHO = {"archive": "models/echo.mar", "sample": {"data": {"a": "b"}, "expect": "echo"}}
ECHO_HANDLER = """\
import os
import time

def handle(requests, context):
    if os.path.exists("/run/hang-echo"):
        print("the echo model hangs on purpose", flush=True)
        time.sleep(600)
    if os.path.exists("/run/break-echo"):
        raise RuntimeError("the echo model is broken on purpose")
    return requests and [{"echo": request["body"]} for request in requests]
"""


def write_echo_archive(path, handler=ECHO_HANDLER, yaml=None, requirements=None):
    model = {"modelName": "other-name", "modelVersion": "2.5", "handler": "echo.py"}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("echo.py", handler)
        if yaml:
            archive.writestr("own.yaml", yaml)
            model["configFile"] = "own.yaml"
        if requirements:
            archive.writestr("requirements.txt", requirements)
            model["requirementsFile"] = "requirements.txt"
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))


class LabFleet(Operator):
    def __init__(self, hosts, folder, store):
        self.hosts = dict(zip(("ctl", "one", "two"), hosts, strict=True))
        self.ctl, self.one, self.two = hosts
        super().__init__(folder, env={"LAB_API_KEY": API_KEY})
        write_echo_archive(folder / "models/echo.mar")
        common = {"device": "cpu", "bundle": str(store.bundle), "peer_firewall": True}
        worker = SMOLLM | {"env": ONE_THREAD, "sample": BRIEF_SAMPLE}
        echo = ECHO | {"workers": 2}
        self.inventory = {
            "ctl": {
                **self.ctl.ssh_data(),
                **common,
                "fastchat_controller": {},
                "fastchat_api": {"listen": self.ctl.address, "api_key": {"env": "LAB_API_KEY"}},
                "fastchat_web": {},
            },
            "one": {
                **self.one.ssh_data("ops"),
                "_sudo": True,
                **common,
                "fastchat_workers": [{"name": "w1", **worker}],
            },
            "two": {
                **self.two.ssh_data(),
                **common,
                "fastchat_workers": [{"name": "w2", **worker}],
                "torchserve": [
                    {"name": "classify", "models": {"sentiment": SENTIMENT}, "env": ONE_THREAD | BRIEF_JVM},
                    {"name": "echo", "models": {"echo": echo}, "env": BRIEF_JVM},
                ],
            },
        }
        self.workspace.write(self.inventory)
        os.environ["no_proxy"] += f",{self.ctl.address}"
        store.give_stack(*hosts)
        store.give_python_38(self.one)
        self.serve_log = self.pyinfra("serve", "-vvv", "--debug", "--diff").text
        self.changed = False

    def settle(self):
        """Put it back as the inventory has it."""
        self.workspace.write(self.inventory)
        if self.changed:
            self.pyinfra("serve", "-y")
            self.changed = False

    def restart(self, service):
        self.invoke("restart", "--service", service)

    @contextmanager
    def edited(self, deploy_afterwards=True):
        """Yield a copy of the inventory to change and write. The next test gets the hosts as they were."""
        try:
            yield copy.deepcopy(self.inventory)
        finally:
            self.workspace.write(self.inventory)
            self.changed |= deploy_afterwards

    def pids(self):
        script = "systemctl show --property=Id,MainPID 'gpufleet-*'"
        blocks = [block.split() for host in self.hosts.values() for block in host.sh(script).split("\n\n")]
        units = [dict(line.split("=") for line in block) for block in blocks if block]
        return {unit["Id"].removeprefix("gpufleet-").removesuffix(".service"): unit["MainPID"] for unit in units}

    def restarted_since(self, before):
        return {name for name, pid in self.pids().items() if before.get(name) != pid}

    def client(self, key=API_KEY):
        return openai.OpenAI(base_url=f"http://{self.ctl.address}:8000/v1", api_key=key, max_retries=0, timeout=120)

    def chat(self, model=MODEL, question="What is the capital of France?", max_tokens=20, key=API_KEY):
        messages = [{"role": "user", "content": question}]
        create = self.client(key).chat.completions.create
        return create(model=model, messages=messages, stream=True, temperature=0, max_tokens=max_tokens)

    def continuation(self):
        """A whole stream that costs little, for a steady load."""
        stream = self.client().completions.create(model=MODEL, prompt="1, 2,", stream=True, temperature=0, max_tokens=2)
        chunks = [chunk.choices[0] for chunk in stream]
        assert chunks[-1].finish_reason in ("stop", "length")
        return "".join(chunk.text for chunk in chunks)
