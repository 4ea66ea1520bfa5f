"""A real gateway on this machine's loopback, and steady clients for any gateway."""

import getpass
import http.client
import json
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

from gpufleet.agent.actions import routing
from gpufleet.agent.core.layout import Layout
from tests.lab.operator import Operator
from tests.support import eventually, free_ports


class LocalGateway(Operator):
    """Deployed under supervisord. Its replicas are any servers that `route` names."""

    def __init__(self, folder, bundle, env=None):
        super().__init__(folder / "workspace", env)
        self.bundle, self.layout = bundle, Layout(str(folder / "prefix"), getpass.getuser())
        self.port, self.metrics_port = free_ports(2)

    def deploy(self, **settings):
        gateway = {"kind": "gateway", "port": self.port, "metrics_port": self.metrics_port} | settings
        host = {"device": "cpu", "prefix": str(self.layout.prefix), "user": self.layout.user, "serve": [gateway]}
        self.workspace.write({"@local": host | {"service_manager": "supervisor", "bundle": str(self.bundle)}})
        if not self.layout.current.exists():
            self.gather()
        return self.pyinfra("serve", "-y").text

    def route(self, *replicas):
        """Each has a url, and any of a route's keys."""
        routes = [
            {"name": f"r{number}", "models": ["m"], "address": "127.0.0.1", "port": urlsplit(one["url"]).port}
            | {"health_page": "/health", "key": None, "serving": True}
            | one
            for number, one in enumerate(replicas)
        ]
        routing.update(self.layout, {"h": {"epoch": "", "serial": 0, "replicas": routes}}, ["h"])


@contextmanager
def local_gateway(folder, bundle, env=None, **settings):
    gateway = LocalGateway(folder, bundle, env)
    try:
        gateway.deploy(**settings)
        yield gateway
    finally:
        gateway.invoke("down", status=None)


class Client:
    """It keeps its connection and never tries again, so it sees every loss."""

    def __init__(self, url, key=None, trusted=None, timeout=60):
        parts, self.key = urlsplit(url), key
        if parts.scheme == "https":
            context = ssl.create_default_context(cadata=trusted)
            self.connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=context)
        else:
            self.connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)

    def send(self, path, body=None, method=None, **headers):
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        self.connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
        return self.connection.getresponse()

    def ask(self, path, body=None, method=None, **headers):
        reply = self.send(path, body, method, **headers)
        text = reply.read().decode()
        return reply.status, json.loads(text) if text[:1] in ("{", "[") else text

    def stream(self, model, tokens=24):
        """What went wrong, if anything did."""
        body = {"model": model, "prompt": "1, 2, 3,", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        try:
            reply = self.send("/v1/completions", body)
            text = reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            self.connection.close()
            return repr(error)
        return None if text.rstrip().endswith("data: [DONE]") else f"{reply.status} {text[-200:]}"


class Streams:
    def __init__(self):
        self.whole, self.lost, self.ended = 0, [], threading.Event()

    def go_on(self, client, model):
        while not self.ended.is_set():
            if fault := client.stream(model):
                self.lost.append(fault)
                self.ended.wait(0.2)
            else:
                self.whole += 1
                self.ended.wait(0.4)  # or the replicas take the cores that the deploy needs
        client.connection.close()

    def wait_for(self, count):
        goal, losses = self.whole + count, len(self.lost) + 20
        eventually(lambda: self.whole >= goal or len(self.lost) > losses, 60)
        assert self.whole >= goal, self.lost


@contextmanager
def steady_streams(*clients, model="smol"):
    """Each client streams one answer after another, from before the block until after it."""
    streams = Streams()
    threads = [threading.Thread(target=streams.go_on, args=(one, model), daemon=True) for one in clients]
    for thread in threads:
        thread.start()
    try:
        streams.wait_for(1)
        yield streams
        streams.wait_for(len(clients))
    finally:
        streams.ended.set()
        for thread in threads:
            thread.join(70)
