"""Starts a part of FastChat 0.2.36 with the mends that it needs: start_fastchat.py PART [FastChat's arguments]."""

import gc
import json
import logging
import os
import signal
import socket
import sys
import time
import traceback
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn

CONTROLLER_WAIT_SECONDS = 300
# A drain, or a deploy that waits to judge it, keeps touching its flag. If that dies, the worker must not stay out.
DRAIN_FLAG_SECONDS = 60
# As --conv-template, it asks for the model's own.
OWN_TEMPLATE = "chat_template"


def argument(flag: str) -> str:
    return sys.argv[sys.argv.index(flag) + 1]


def post(url: str, body: object = None) -> None:
    urllib.request.urlopen(url, json.dumps(body).encode(), timeout=5).close()


def wait_for_controller(url: str) -> None:
    """Left alone, a worker loads its whole model first, and then dies if the controller is away."""
    deadline = time.monotonic() + CONTROLLER_WAIT_SECONDS
    reported = -float("inf")
    while True:
        try:
            return post(f"{url}/list_models")
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"no controller at {url} after {CONTROLLER_WAIT_SECONDS} s: {error}")
            if time.monotonic() - reported > 15:
                reported = time.monotonic()
                print(f"waiting for the controller at {url}: {error}")
        time.sleep(1)


def serve(app: Any, args: Any, sockets: list[socket.socket] | None = None) -> None:
    uvicorn.Server(uvicorn.Config(app, host=args.host, port=args.port, timeout_graceful_shutdown=20)).run(sockets)


def controller() -> None:
    from controller_health import Controller  # type: ignore[import-not-found]
    from fastchat.serve import controller as module

    module.Controller = Controller
    args, module.controller = module.create_controller()
    module.controller.mount(module.app)
    serve(module.app, args)


def api() -> None:
    from api_routes import RequireKey, replace_routes  # type: ignore[import-not-found]
    from fastchat.serve import openai_api_server as module

    if key_file := os.environ.get("GPUFLEET_API_KEY_FILE"):
        module.app.add_middleware(RequireKey, key=Path(key_file).read_bytes())
    args = module.create_openai_api_server()
    replace_routes(module.app, args.controller_address)
    serve(module.app, args)


def mended(stock: Any, sockets: list[socket.socket], adapter: Any, embedder: Any) -> Any:
    from template_choice import guess, is_made_for  # type: ignore[import-not-found]
    from worker_generation import Generator  # type: ignore[import-not-found]
    from worker_prompts import Prompter  # type: ignore[import-not-found]

    flag = Path(os.environ["GPUFLEET_DRAIN_FLAG"])

    def draining() -> bool:
        try:
            seen = flag.stat()
        except FileNotFoundError:
            return False
        # Text in it is the verdict on a wrong answer, which lasts.
        return bool(seen.st_size) or time.time() - seen.st_mtime < DRAIN_FLAG_SECONDS

    class Worker(stock):  # type: ignore[misc]
        was_draining = False
        task = "embed" if embedder else "generate"

        def make_conv_template(self, conv_template: str | None, model_path: str) -> Any:
            self.named = conv_template
            if conv_template in (None, OWN_TEMPLATE):
                return guess(adapter, model_path)
            return super().make_conv_template(conv_template, model_path)

        def _choose_template(self) -> None:
            model, config = os.environ["GPUFLEET_MODEL"], self.model.config
            made_for = is_made_for(self.conv.name, adapter, model, config)
            self.prompter = Prompter(self, bool(self.named), made_for, self.named == OWN_TEMPLATE)
            self.generate_stream_func: Any = Generator(self.generate_stream_func, self.prompter)
            if not embedder:
                why = f": {self.prompter.fault}" if self.prompter.fault else ""
                print(f"gpufleet: chats are prompted by {self.prompter.description}{why}")

        def init_heart_beat(self) -> None:
            self._choose_template()  # the model has loaded, and nobody knows of the worker yet
            # FastChat registers before it listens, and loses the requests that come in between.
            host, port = argument("--host"), int(argument("--port"))
            sockets.append(
                socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            )
            self.was_draining = draining()
            super().init_heart_beat()

        def get_status(self) -> Any:
            own = {"task": self.task, "dimensions": embedder and embedder.dimensions}
            if not embedder:
                own |= {"template": self.prompter.description, "template_fault": self.prompter.fault}
                own["sampling"] = self.generate_stream_func.sampling
                own["logprobs"] = self.generate_stream_func.is_common and not self.model.config.is_encoder_decoder
            return {**super().get_status(), **own, **({"model_names": []} if draining() else {})}

        def get_embeddings(self, params: Any) -> Any:
            return embedder.embed(params) if embedder else super().get_embeddings(params)

        def send_heart_beat(self) -> None:
            try:
                super().send_heart_beat()
                if self.was_draining and not draining():
                    self.register_to_controller()
                self.was_draining = draining()
            except Exception as error:  # it would end the heartbeat thread, and so the worker's registration
                print(f"heartbeat failed: {error!r}")

    return Worker


def config_of(path: str) -> Any:
    config = Path(path, "config.json")
    return json.loads(config.read_bytes()) if config.exists() else {}


def embedder_for(path: str) -> Any:
    """None for a model that is to generate. The files may not have been on the host when the plan was made."""
    import model_task  # type: ignore[import-not-found]
    from worker_embedding import Embedder  # type: ignore[import-not-found]

    task = os.environ.get("GPUFLEET_TASK") or model_task.task_of(config_of(path), os.listdir(path))
    return Embedder(path) if task == model_task.EMBED else None


def worker() -> None:
    wait_for_controller(argument("--controller-address"))
    gc.disable()  # imports leave no garbage to look for
    from fastchat.model import model_adapter
    from fastchat.serve import model_worker as module
    from transformers import dynamic_module_utils
    from worker_slots import Slots  # type: ignore[import-not-found]
    from worker_weights import refuse_missing  # type: ignore[import-not-found]

    # FastChat collects garbage after each request, which would walk all of torch and transformers every time.
    gc.freeze()
    gc.enable()
    # An old transformers may ask at the terminal whether to trust a config, and leave an alarm that ends the process.
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    guess, path = model_adapter.get_model_adapter, argument("--model-path")
    embedder = embedder_for(path)
    refuse_missing(unused=("pooler",) if embedder else ())
    # The adapter is guessed from words anywhere in the path, so one such as /home/robin would choose it.
    adapter = embedder or guess(os.environ["GPUFLEET_MODEL"])
    # The first two load no head and the third nothing. The last is found in any "prompt", and loads only MPT.
    kind = type(adapter).__name__.removesuffix("Adapter")
    if kind in ("BGE", "E5", "Gemini") or (kind == "MPT" and config_of(path).get("model_type") != "mpt"):
        adapter = model_adapter.BaseModelAdapter()
    model_adapter.get_model_adapter = lambda given: adapter if given == path else guess(given)

    sockets: list[socket.socket] = []
    module.ModelWorker = mended(module.ModelWorker, sockets, adapter, embedder)
    args, loaded = module.create_model_worker()
    gc.collect()
    gc.freeze()  # the model, too
    module.app.add_middleware(Slots, worker=loaded)
    module.app.post("/gpufleet/prompt")(loaded.prompter.prompt)
    # The controller's checks would fill the log.
    logging.getLogger("uvicorn.access").addFilter(lambda record: "/worker_get_status?health" not in record.getMessage())
    # uvicorn finishes its requests, then raises the signal again for this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        serve(module.app, args, sockets)
    finally:
        # Listed with no models, it gets no more requests. Otherwise it would for up to three minutes.
        status = {"model_names": [], "speed": 1, "queue_length": 0}
        goodbye = {"worker_name": args.worker_address, "check_heart_beat": True, "worker_status": status}
        with suppress(OSError):
            post(f"{args.controller_address}/register_worker", goodbye)


def web() -> None:
    wait_for_controller(argument("--controller-url"))
    import web_chats  # type: ignore[import-not-found]

    web_chats.run()


def main() -> None:
    print(f"gpufleet: starting FastChat's {sys.argv[1]}")
    sys.dont_write_bytecode = True  # a release's folder holds only the release
    status = 1
    try:
        {"controller": controller, "api": api, "worker": worker, "web": web}[sys.argv.pop(1)]()
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.__stderr__)
        status = stop.code if isinstance(stop.code, int) else 1
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
    # The controller's heartbeat thread would keep a process alive that no longer listens.
    os._exit(status)


if __name__ == "__main__":
    main()
