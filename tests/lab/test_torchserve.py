"""The real TorchServe: a finished archive's settings, its clients' key, and its drain."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.lab.fleet import API_KEY, BRIEF_JVM, ONE_THREAD, write_echo_archive
from tests.lab.hosts import lab
from tests.lab.operator import BUILD_SECONDS, Operator
from tests.support import BIN, eventually

pytestmark = [pytest.mark.lab, pytest.mark.stack]

# TorchServe takes a URL with "/token" in it for a call to renew a key.
NAME = "token-echo"
HANDLER = """\
import os
import time

from ts.handler_utils.utils import send_intermediate_predict_response

def handle(requests, context):
    if not requests:
        return None
    if requests[0]["body"] == b"stream":
        send_intermediate_predict_response(["begun "], context.request_ids, "OK", 200, context)
    if requests[0]["body"] in (b"slow", b"stream"):
        open("/tmp/held", "w").close()
        while os.path.exists("/tmp/held"):
            time.sleep(0.1)
    return [{"batch": len(requests), **context.model_yaml_config["handler"]} for request in requests]
"""
WORDS_HANDLER = """\
import humanize

def handle(requests, context):
    return requests and [humanize.intword(int(request["body"])) for request in requests]
"""
OWN_YAML = "minWorkers: 3\nmaxWorkers: 3\nbatchSize: 16\njobQueueSize: 7\nhandler: {kept: 1, changed: 1}\n"
CONFIG = {"batchSize": "2", "maxBatchDelay": 300, "responseTimeout": 400, "handler": {"changed": 2}}
ANSWER = {"batch": 1, "kept": 1, "changed": 2}


class Site(Operator):
    def __init__(self, folder, host, store):
        super().__init__(folder, {"KEY": API_KEY})
        self.host = host
        self.entry = host.ssh_data() | {"device": "cpu", "bundle": str(store.bundle)}
        write_echo_archive(folder / "models/echo.mar", HANDLER, OWN_YAML, requirements="numpy\n")
        store.give_stack(host)
        store.give_python_38(host)

    def declare(self, host=None, **keys):
        model = {"archive": "models/echo.mar", "config": CONFIG, "workers": "1-2", "sample": "quick"}
        service = {"name": "ts", "models": {NAME: model}, "env": ONE_THREAD | BRIEF_JVM, **keys}
        self.workspace.write({"h": self.entry | {"torchserve": [service], **(host or {})}})

    def key(self, *arguments):
        return self.invoke("key", *arguments).stdout.strip()

    def call(self, key, url, options=""):
        command = f"curl -s -m 300 -w '%{{http_code}}' -H @- {options} '127.0.0.1:{url}'"
        text = self.host.sh(command, input=f"Authorization: Bearer {key}", status=None, timeout=330)
        return int(text[-3:]), text[:-3]

    def predict(self, key, body="quick"):
        return self.call(key, f"8080/predictions/{NAME}", f"-H 'Content-Type: application/octet-stream' -d {body}")

    def finding(self, check):
        (found,) = [one for one in self.validate("--only", check) if one["check"] == check]
        return found["status"], found["message"]

    @contextmanager
    def holding(self, ask):
        """Yield a request that a worker has begun, and does not end until /tmp/held is gone."""
        with ThreadPoolExecutor() as pool:
            request = pool.submit(ask)
            try:
                eventually(lambda: self.host.run("test -e /tmp/held", status=None).returncode == 0)
                yield request
            finally:
                self.host.sh("rm -f /tmp/held")

    def assert_drains(self, key, *command, body="slow"):
        with ThreadPoolExecutor() as pool, self.holding(lambda: self.predict(key, body)) as request:
            change = pool.submit(self.workspace.run, *command, timeout=600)
            eventually(lambda: change.done() or self.call(key, "8080/ping")[0] == 503, 300)
            assert self.predict(key)[0] == 503
            assert not request.done()
        status, text = request.result()
        assert (status, json.loads(text.removeprefix("begun "))) == (200, ANSWER)
        assert ("draining ts" in change.result().text, "not drained" in change.result().text) == (True, False)


DEPLOY = ("pyinfra", "inventory/gpu.py", "deploys/serve.py", "-y")


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, store):
    with lab(1) as (host,):
        site = Site(tmp_path_factory.mktemp("workspace"), host, store)
        site.declare()
        site.workspace.run(*DEPLOY, timeout=600)
        yield site


@pytest.fixture
def site(deployed):
    deployed.declare()
    return deployed


def test_the_inventorys_settings_win_over_the_archives_and_leave_the_rest(site):
    management = site.key("--kind", "management")
    url = f"8081/models/%74{NAME[1:]}"
    (model,) = json.loads(site.call(management, url)[1])
    wanted = {"minWorkers": 1, "maxWorkers": 2, "batchSize": 2, "maxBatchDelay": 300, "responseTimeout": 400}
    assert model.items() >= (wanted | {"startupTimeout": 600}).items()
    assert (len(model["workers"]), model["jobQueueStatus"]["remainingCapacity"]) == (1, 7)
    assert json.loads(site.predict(site.key())[1]) == ANSWER

    site.call(management, f"{url}?min_worker=2&synchronous=true", "-X PUT")
    assert site.finding("torchserve.workers") == ("pass", f"ts: 2 of 2 workers of {NAME} are READY")
    site.call(management, f"{url}?min_worker=1&synchronous=true", "-X PUT")


def test_a_restart_lets_a_stream_end_and_keeps_the_key(site):
    key = site.key()
    site.assert_drains(key, "invoke", "restart", body="stream")
    assert site.predict(key)[0] == 200


def test_only_the_management_key_drains_and_only_while_its_caller_lives(site):
    key, management = site.key(), site.key("--kind", "management")
    assert site.call(key, "8081/gpufleet/drain", "-X POST")[0] == 400
    assert site.call(management, "8081/gpufleet/drain", "-X POST") == (200, '{"requests": 0}\n')
    eventually(lambda: site.predict(key)[0] == 200)


def test_a_drain_waits_for_grpc_and_not_for_a_client_that_has_left(site):
    key, management = site.key(), site.key("--kind", "management")

    def left():
        return json.loads(site.call(management, "8081/gpufleet/drain", "-X POST")[1])["requests"]

    def by_grpc():
        # A PredictionsRequest of inference.proto, with model_name and input["body"].
        message = b"\x0a%c%s\x1a\x0c\x0a\x04body\x12\x04slow" % (len(NAME), NAME.encode())
        site.host.write("/tmp/message", (len(message).to_bytes(5) + message).decode())
        options = "--http2-prior-knowledge -H 'Content-Type: application/grpc' -o /dev/null --data-binary @/tmp/message"
        return site.call(key, "7070/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions", options)

    with site.holding(by_grpc):
        assert left() == 1
    with site.holding(lambda: site.predict(key, "slow -m 2")) as abandoned:
        assert abandoned.result()[0] == 0
        eventually(lambda: left() == 0)


def test_a_renewed_key_ends_the_old_one_and_survives_a_crash(site):
    old, new = site.key(), site.key("--renew")
    site.host.sh("systemctl kill --signal KILL gpufleet-ts")
    eventually(lambda: site.predict(new)[0] == 200, 300)
    assert site.predict(old)[0] == 400


def test_a_deploy_and_a_rollback_drain_it_and_the_inventory_may_give_the_key(site):
    own = site.key()
    site.declare(api_key={"env": "KEY"})
    site.assert_drains(own, *DEPLOY)
    assert (site.key(), site.predict(API_KEY)[0], site.predict(own)[0]) == (API_KEY, 200, 400)
    assert site.finding("torchserve.token")[0] == "pass"

    search = "grep -rlFf - /etc/systemd /opt/gpufleet --exclude-dir=stacks --exclude-dir=cache -D skip"
    holders = site.host.sh(f"{search} | xargs stat -c '%a %U'", input=API_KEY)
    assert sorted(holders.splitlines()) == ["400 gpufleet", "600 gpufleet"]
    seen = site.host.sh("journalctl -a; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ | tr '\\0' ' '", status=None)
    assert ("ManagedModelServer" in seen, API_KEY in seen, own in seen) == (True, False, False)

    renewer = json.loads(site.host.sh("cat /opt/gpufleet/var/ts/key_file.json"))["API"]["key"]
    site.call(renewer, "8081/token?type=inference")
    status, message = site.finding("torchserve.token")
    assert (status, "no longer takes its api_key" in message) == ("fail", True)

    site.assert_drains(site.key(), "invoke", "rollback")
    assert site.predict(own)[0] == 200


@pytest.mark.slow
def test_the_key_survives_a_reboot_and_maintenance_which_drains(site):
    key = site.key()
    site.host.reboot()
    eventually(lambda: site.predict(key)[0] == 200, 300)
    site.declare({"maintenance": True})
    site.assert_drains(key, *DEPLOY)
    assert site.call(key, "8080/ping")[0] == 0
    site.declare()
    site.workspace.run(*DEPLOY, timeout=600)
    assert site.predict(key)[0] == 200


@pytest.mark.slow
def test_a_request_that_never_ends_holds_a_restart_only_for_drain_timeout(site):
    site.declare(drain_timeout=2)
    assert "starting" not in site.workspace.run(*DEPLOY, timeout=600).text
    with site.holding(lambda: site.predict(site.key(), "slow")) as request:
        assert "ts is not drained: it still has requests after 2 s" in site.invoke("restart").text
    assert request.result()[0] != 200


@pytest.mark.slow
def test_the_line_that_a_refusal_gives_makes_a_stack_that_serves(site):
    models = site.workspace.path / "models"
    (models / "words.py").write_text(WORDS_HANDLER)
    (models / "requirements.txt").write_bytes("# frozen\r\nHumanize >= 4, < 5\r\nnumpy\r\n".encode("utf-16"))
    sample = {"text": "1200000", "expect": "1.2 million"}
    words = {"words": {"handler": "models/words.py", "requirements": "models/requirements.txt", "sample": sample}}
    key, host = site.key(), {"deepspeed_ops": []}
    site.declare(host, models=words)
    refusal = site.workspace.run(*DEPLOY, status=1).text
    assert site.predict(key)[0] == 200

    line, stack = re.search(r'`(invoke lock [^`]*)`, and set "stack": "(.*?)"', refusal).groups()
    site.workspace.run("/bin/sh", "-c", f"{BIN}/{line}", timeout=900)
    site.declare(host | {"stack": stack}, models=words)
    site.gather()
    site.workspace.run(*DEPLOY, timeout=BUILD_SECONDS)
    assert site.call(key, "8080/predictions/words", "-H 'Content-Type: text/plain' -d 3000000") == (200, "3.0 million")
