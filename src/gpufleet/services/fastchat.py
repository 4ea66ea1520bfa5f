"""FastChat: the controller, its workers, the OpenAI API and the web UI."""

import argparse
import json
import shlex
from typing import Annotated, ClassVar

from pydantic import Field

from gpufleet.agent.trials.fastchat import CALL_SECONDS, REJOIN_SECONDS
from gpufleet.errors import suggest
from gpufleet.fleet.settings import (
    Address,
    Invalid,
    Name,
    Secret,
    Text,
    is_loopback,
    matching,
)
from gpufleet.probe.hardware import Card
from gpufleet.probe.snapshot import Listener
from gpufleet.services.base import (
    LOOPBACK,
    Declared,
    Directory,
    Peer,
    Placed,
    Process,
    Service,
    Trial,
    gpu_variables,
    launcher,
)
from gpufleet.services.language import LanguageService
from gpufleet.services.memory import Need, language_model

LAUNCHER = "start_fastchat.py"
# Upstream's 45 s would leave a restarted controller without workers for that long.
HEARTBEAT_SECONDS = 10
COMMON_FLAGS = {"--host": "listen, or the host's address", "--port": "port", "--ssl": "a TLS proxy in front"}


def _process(placed: Placed, part: str, arguments: list[str], env: dict[str, str]) -> Process:
    program = [f"{placed.stack}/bin/python", f"{placed.files}/{LAUNCHER}", part]
    return Process(
        [*program, "--host", placed.bind, "--port", str(placed.port), *arguments],
        # With LOGDIR empty it logs to the service manager alone, not to a new file at each start.
        {"LOGDIR": "", "TMPDIR": str(placed.work), **gpu_variables(placed.cards), **env},
        {LAUNCHER: launcher(LAUNCHER)},
    )


def _controller_call(caller: Placed, controller: Placed, action: str = "controller") -> Trial:
    return Trial(caller.host, f"fastchat.{action}", {"url": controller.url}, CALL_SECONDS)


def controller_of(placed: Placed) -> Placed:
    return placed if isinstance(placed.spec, Controller) else placed.callees[0]


def workers_of(placed: Placed) -> list[Placed]:
    return [callee for callee in placed.callees if isinstance(callee.spec, Worker)]


def _listening(workers: list[Placed]) -> list[str]:
    return [worker.url for worker in workers if worker.listener]


class Controller(Service):
    kind = inventory_key = "fastchat_controller"
    default_port = 21001
    reserved_flags = COMMON_FLAGS

    name: Name = "fastchat-controller"

    def callees(self, declared: Declared, directory: Directory) -> list[Declared]:
        return _workers_under(declared, directory)

    def describe(self, placed: Placed) -> Process:
        return _process(placed, "controller", [], {})

    def ready_trials(self, placed: Placed) -> list[Trial]:
        return [_controller_call(placed, placed)]

    def trials(self, placed: Placed) -> dict[str, Trial]:
        if not placed.listener:
            return {}
        arguments = {"url": placed.url, "expected": _listening(workers_of(placed))}
        registry = Trial(placed.host, "fastchat.registry", arguments, REJOIN_SECONDS)
        return {"controller": _controller_call(placed, placed), "registry": registry}


class Member(Service):
    """A service that belongs to a controller."""

    controller: str | None = None

    def find_controller(self, declared: Declared, directory: Directory) -> Declared:
        controllers = {controller.host: controller for controller in directory[Controller]}
        if not controllers:
            raise Invalid("there is no controller in the inventory", 'Give one host "fastchat_controller": {}.')
        if self.controller and self.controller not in controllers:
            raise Invalid(f"{self.controller!r} has no controller", suggest(self.controller, controllers), "controller")
        if len(controllers) == 1:
            return directory[Controller][0]
        if chosen := controllers.get(self.controller or declared.host):
            return chosen
        raise Invalid("there are several controllers", f'Set "controller" to one of: {", ".join(controllers)}.')

    def waits_for(self, callees: list[Peer]) -> list[Peer]:
        return callees[:1]

    def trials(self, placed: Placed) -> dict[str, Trial]:
        controller = controller_of(placed)
        return {"controller": _controller_call(placed, controller)} if controller.listener else {}


def _workers_under(controller: Declared, directory: Directory) -> list[Declared]:
    def belongs(worker: Declared) -> bool:
        try:
            return isinstance(worker.spec, Worker) and worker.spec.find_controller(worker, directory) is controller
        except Invalid:  # reported at the worker
            return False

    return list(filter(belongs, directory[Worker]))


def _load_options(args: list[str]) -> argparse.Namespace:
    """Those of a worker's `args` that bear on its memory."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--dtype", "--max-gpu-memory", "--gptq-wbits", "--awq-wbits"):
        parser.add_argument(flag, nargs="?")
    for flag in ("--load-8bit", "--cpu-offloading", "--enable-exllama", "--enable-xft"):
        parser.add_argument(flag, nargs="?", const=True)
    return parser.parse_known_args(args)[0]


class Worker(Member, LanguageService):
    kind = "fastchat_worker"
    inventory_key = "fastchat_workers"
    several = True
    default_port = 21002
    start_needs = ("fastchat.controller",)
    reserved_flags = COMMON_FLAGS | {
        "--worker-address": "the host's address",
        "--controller-address": "controller",
        "--model-path": "model",
        "--model-names": "model_names",
        "--revision": "revision",
        "--device": "the host's device",
        "--gpus": "gpus",
        "--num-gpus": "gpu_count",
        "--no-register": "",
    }

    model_names: Annotated[list[Annotated[Text, matching(r"[^,\s-][^,]*", "Use no comma.")]], Field(min_length=1)] = []
    conv_template: Name | None = None

    def memory_need(self, placed: Placed, cards: list[Card]) -> Need:
        given = _load_options(self.args)
        if any([given.gptq_wbits, given.awq_wbits, given.cpu_offloading, given.enable_exllama, given.enable_xft]):
            return Need.of_unknown_size(len(cards), "its args choose a loader of their own")
        # FastChat loads float16 whatever the files hold, and compresses to 8 bits only on a single card.
        width = 4 if given.dtype == "float32" else 2
        return language_model(
            self.size(placed),
            len(cards),
            split=len(cards),
            weight_bytes=1 if given.load_8bit and len(cards) == 1 else width,
            cache_bytes=width,
            tokens=self.cache_tokens,
            advice='Give it more or emptier cards, "args": ["--load-8bit"] on one card, or fewer cache_tokens.',
        )

    def memory_settings(self, placed: Placed) -> object:
        return [self.model, self.revision, self.cache_tokens, vars(_load_options(self.args))]

    def _memory_flag(self, placed: Placed) -> list[str]:
        """Without it, FastChat fills the first card to 85% and leaves it no room for its share of the KV cache."""
        limit = placed.memory_limit.mib if placed.memory_limit else None
        return ["--max-gpu-memory", f"{limit}MiB"] if limit and not _load_options(self.args).max_gpu_memory else []

    def served_names(self, managed: bool) -> list[str]:
        """Its own name, and FastChat's default, under which the workers of one model share the load."""
        default = self.model.rstrip("/").rpartition("/")[2].replace(",", "_")
        return self.model_names or list(dict.fromkeys([self.name, default] if managed else [default]))

    def callees(self, declared: Declared, directory: Directory) -> list[Declared]:
        return [self.find_controller(declared, directory)]

    def describe(self, placed: Placed) -> Process:
        path = str(placed.layout.model(self.model, self.revision))
        arguments = [
            *("--worker-address", placed.url, "--controller-address", controller_of(placed).url),
            *("--model-path", path, "--model-names", ",".join(self.served_names(managed=True))),
            *(("--device", "cuda", "--num-gpus", str(len(placed.cards))) if placed.cards else ("--device", "cpu")),
            *self._memory_flag(placed),
            *(("--conv-template", self.conv_template) if self.conv_template else ()),
        ]
        env = {
            "GPUFLEET_MODEL": self.model,
            "HF_HUB_OFFLINE": "1",
            "FASTCHAT_WORKER_HEART_BEAT_INTERVAL": str(HEARTBEAT_SECONDS),
        }
        return _process(placed, "worker", arguments, env)

    def preflight_trials(self, placed: Placed) -> list[Trial]:
        arguments = {"python": f"{placed.stack}/bin/python", "name": self.conv_template}
        return [Trial(placed.host, "fastchat.template", arguments, 60)] if self.conv_template else []

    def ready_trials(self, placed: Placed) -> list[Trial]:
        arguments = {"url": placed.url, "controller_url": controller_of(placed).url}
        return [Trial(placed.host, "fastchat.joined", arguments, CALL_SECONDS)]

    def trials(self, placed: Placed) -> dict[str, Trial]:
        found = super().trials(placed)
        if placed.listener:
            for host in {placed.host, *(caller.host for caller in placed.callers)}:
                found[f"from {host}"] = Trial(host, "fastchat.worker", {"url": placed.url}, CALL_SECONDS)
            arguments = {"url": placed.url, "prompt": self.sample.prompt, "pid": placed.listener.pid}
            found["generate"] = Trial(
                placed.host, "fastchat.generate", arguments, self.sample.timeout, ("fastchat.generate",)
            )
        return found


class Front(Member):
    """A service that takes clients' requests, asks the controller for a worker, and calls that worker itself."""

    page: ClassVar[str]

    listen: Address = LOOPBACK

    def listen_address(self) -> str:
        return self.listen

    def callees(self, declared: Declared, directory: Directory) -> list[Declared]:
        controller = self.find_controller(declared, directory)
        return [controller, *_workers_under(controller, directory)]

    def _answers(self, placed: Placed) -> Trial:
        return Trial(
            placed.host, "web.answers", {"url": placed.url + self.page, "statuses": [200, 401, 405]}, CALL_SECONDS
        )

    def ready_trials(self, placed: Placed) -> list[Trial]:
        return [_controller_call(placed, controller_of(placed), "reaches_controller"), self._answers(placed)]

    def trials(self, placed: Placed) -> dict[str, Trial]:
        return super().trials(placed) | ({"answers": self._answers(placed)} if placed.listener else {})


def models_behind(front: Placed) -> dict[str, list[Placed]]:
    """The fewest names that together lead to every worker, with the workers that answer to each."""
    by_name: dict[str, list[Placed]] = {}
    shared = []
    for worker in workers_of(front):
        assert isinstance(worker.spec, Worker)
        names = worker.spec.served_names(worker.managed)
        shared += [] if worker.maintenance else names[-1:]
        for name in names:
            by_name.setdefault(name, []).append(worker)
    return {name: by_name[name] for name in shared}


class Api(Front):
    kind = inventory_key = "fastchat_api"
    default_port = 8000
    # The route that ignores FastChat's own keys. A GET is refused with 401 or, if it is open, 405.
    page = "/api/v1/chat/completions"
    reserved_flags = COMMON_FLAGS | {"--controller-address": "controller", "--api-keys": "api_key"}

    name: Name = "fastchat-api"
    api_key: Secret | None = None

    def verify(self, declared: Declared) -> None:
        if not is_loopback(self.listen) and self.api_key is None and declared.managed:
            fix = 'Add "api_key": {"env": "NAME"}, or remove listen.'
            raise Invalid(f"an API that listens on {self.listen} needs a key", fix, key="api_key")

    def exposure(self, listener: Listener, status: int) -> str | None:
        if is_loopback(listener.address) or status == 401:
            return None
        return f"{self.page} is open on {listener.address} with no key"

    def secrets(self) -> dict[str, Secret]:
        return {"api_key": self.api_key} if self.api_key else {}

    def describe(self, placed: Placed) -> Process:
        env = {"GPUFLEET_API_KEY_FILE": str(placed.secret_file("api_key"))} if self.api_key else {}
        return _process(placed, "api", ["--controller-address", controller_of(placed).url], env)

    def _key(self, placed: Placed) -> dict[str, str] | None:
        if self.api_key is None:
            return None
        if placed.managed:
            return {"file": str(placed.secret_file("api_key"))}
        return {"value": self.api_key.read(placed.workspace)}

    def trials(self, placed: Placed) -> dict[str, Trial]:
        found = super().trials(placed)
        controller = controller_of(placed)
        for model, workers in models_behind(placed).items() if placed.listener and controller.listener else ():
            assert isinstance(workers[0].spec, Worker)
            sample = workers[0].spec.sample
            arguments = {
                "url": placed.url,
                "controller_url": controller.url,
                "model": model,
                "workers": _listening(workers),
                "prompt": sample.prompt,
                "key": self._key(placed),
            }
            timeout = sample.timeout + REJOIN_SECONDS
            found[f"stream {model}"] = Trial(
                placed.host, "fastchat.api_stream", arguments, timeout, ("fastchat.generate",)
            )
        return found

    def example(self, placed: Placed, key_command: str) -> tuple[str, list[str]] | None:
        model = next(iter(models_behind(placed)), None)
        if model is None:
            return None
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"model": model, "stream": True, "temperature": 0, "max_tokens": 40, "messages": [question]}
        words = [
            "-N",
            f"{placed.url}/v1/chat/completions",
            "-H",
            "Content-Type: application/json",
            "-d",
            json.dumps(body),
        ]
        key = []
        if self.api_key:
            value = f"${self.api_key.env}" if self.api_key.env else f"$(cat {shlex.quote(self.api_key.file or '')})"
            key = ["-H", f'"Authorization: Bearer {value}"']
        return f"Stream an answer from {model}", [*map(shlex.quote, words), *key]


class Web(Front):
    kind = inventory_key = "fastchat_web"
    default_port = 7860
    page = "/"
    start_needs = ("fastchat.controller",)
    reserved_flags = COMMON_FLAGS | {"--controller-url": "controller", "--share": "listen"}

    name: Name = "fastchat-web"

    def exposure(self, listener: Listener, status: int) -> str | None:
        if is_loopback(listener.address) or any(word.startswith("--gradio-auth") for word in listener.command):
            return None
        return f"the web UI is open on {listener.address} with no login"

    def describe(self, placed: Placed) -> Process:
        arguments = ["--controller-url", controller_of(placed).url, "--model-list-mode", "reload"]
        env = {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": f"{placed.work}/gradio"}
        return _process(placed, "web", arguments, env)
