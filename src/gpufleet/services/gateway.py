"""One OpenAI URL for all engines of the fleet, served by HAProxy.

Its release names no replica. rollout/gateways.py tells it what their hosts really serve.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from gpufleet.agent.actions import routing
from gpufleet.agent.core import layout
from gpufleet.agent.probe.model_task import GENERATE
from gpufleet.agent.protocol.results import Embedding, Generation, Routes
from gpufleet.agent.trials import gateway, openai
from gpufleet.errors import PlanProblem
from gpufleet.services.base import (
    LOOPBACK,
    DeclaredService,
    Label,
    Peer,
    PlannedService,
    Process,
    Reload,
    ServicesByKind,
    Trial,
    declared_of_kind,
    launcher,
    trial,
)
from gpufleet.services.gateway_secrets import RENEW, WARNING_DAYS, ClientKeys, Tls, end_of
from gpufleet.services.language import EMBEDDING, GENERATION
from gpufleet.services.openai import Backends, OpenAIEngine, OpenAIFront
from gpufleet.services.rendering import render
from gpufleet.settings import (
    Address,
    Invalid,
    Name,
    Port,
    Seconds,
    Secret,
    SecretSource,
    is_loopback,
    is_wildcard,
    whole_number,
    with_port,
)

ROUTES = Label[Routes]("routes")
ROUTES_CHECK, CERTIFICATE_CHECK = "gateway.routes", "gateway.certificate"
KEYS_FIX = 'Give each client a key: "api_keys": {"CLIENT": {"env": "NAME"}}.'
METRICS_PORT = 8404
CONTROL = "gateway_control.py"
# The client that gpufleet's trials are, and the secret with its key.
OWN_CLIENT, OWN_KEY = "_gpufleet", "own_key"
# For the headers, and for what HAProxy keeps free.
BUFFER_MARGIN = 64 << 10
ERRORS = {
    "missing_model": (400, "The body must be a JSON object with a model."),
    "invalid_api_key": (401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY."),
    "unknown_url": (404, "The gateway has no such route."),
    "model_not_found": (404, "The model does not exist. GET /v1/models lists those that do."),
    "method_not_allowed": (405, "This route takes only POST."),
    "request_timeout": (408, "The request did not arrive in time."),
    "request_too_large": (413, "The request is too large. Put its model first, or raise max_request_mib."),
    "gateway_error": (500, "The gateway could not pass the request on."),
    "replica_failed": (502, "The replica broke off before it answered."),
    "no_replica": (503, "No replica of this model is ready. Try again."),
    "replica_timeout": (504, "The replica did not answer in time."),
}
HAPROXY_ERRORS = ("request_timeout", "gateway_error", "replica_failed", "no_replica", "replica_timeout")

OneOrMore = Annotated[
    list[Secret],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]


def _error(code: str) -> str:
    status, message = ERRORS[code]
    kind = "invalid_request_error" if status < 500 else "server_error"
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})


class Gateway(OpenAIFront):
    kind = "gateway"
    several = True
    default_port = 8000
    generate_check = "gateway.generate"
    page = "/v1/models"
    page_statuses = (200, 401)

    name: Name = "gateway"
    api_keys: dict[Name, OneOrMore] = {}
    tls: Tls | None = None
    metrics_port: Port | None = None
    metrics_listen: Address = LOOPBACK
    max_request_mib: Annotated[int, BeforeValidator(whole_number(1, 128))] = 16
    idle_timeout: Seconds = 3600
    drain_timeout: Seconds = 120

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_others_have(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fixes = {
            "api_key": KEYS_FIX,
            "args": "Remove it.",
            "fleet_replicas": "Put the entry on each host that is to have one.",
        }
        for key in fixes.keys() & data.keys():
            raise Invalid("a gateway has no such key", fixes[key], key=key)
        keys, tls = data.get("api_keys", {}), data.get("tls")
        if not isinstance(keys, dict) or any(isinstance(keys.get(source), str) for source in ("env", "file")):
            raise Invalid("it lacks the clients' names", KEYS_FIX, key="api_keys")
        if tls is not None and (not isinstance(tls, dict) or isinstance(tls.get("cert"), dict)):
            raise Invalid("it has another shape", 'Give {"cert": "PATH", "key": {"file": "PATH"}}.', key="tls")
        return data

    def verify(self, declared: DeclaredService) -> None:
        if not declared.managed:
            raise Invalid("gpufleet cannot route through a host that it does not manage", "Put it on a managed host.")
        if not is_loopback(self.listen) and not self.api_keys:
            fix = 'Add "api_keys": {"CLIENT": {"env": "NAME"}}, or remove listen.'
            raise Invalid(f"a gateway that listens on {self.listen} needs keys", fix, key="api_keys")

    def secrets(self) -> dict[str, SecretSource]:
        found: dict[str, SecretSource] = {"api_keys": ClientKeys(self.api_keys)} if self.api_keys else {}
        return found | ({"tls": self.tls} if self.tls else {})

    def made_secrets(self, planned: PlannedService) -> list[str]:
        return [OWN_KEY]

    def key_file(self, planned: PlannedService) -> str:
        return str(planned.secret_file(OWN_KEY))

    def client_key(self) -> Secret | None:
        return next((keys[0] for keys in self.api_keys.values()), None)

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    def fixed_ports(self) -> dict[str, int]:
        """Its URL is handed out, so no other service may move it."""
        given = {"metrics_port": self.metrics_port} if self.metrics_port else {}
        return {"port": self.port or self.default_port} | given

    def wanted_ports(self) -> dict[str, int]:
        return {"metrics_port": METRICS_PORT} | self.fixed_ports()

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        return list(declared_of_kind(directory, OpenAIEngine))

    def addressed(self, upstreams: list[Peer]) -> list[Peer]:
        return []

    def process(self, planned: PlannedService) -> Process:
        """All is in files that a reload reads, so only a new stack or `env` restarts it."""
        largest = self.max_request_mib << 20
        config = render(
            "haproxy.cfg",
            spec=self,
            buffer=largest + BUFFER_MARGIN,
            public=with_port(planned.bind, planned.port),
            tls=f" ssl crt '{planned.secret_file('tls')}' alpn http/1.1" if self.tls else "",
            metrics=with_port(self.metrics_listen, planned.ports["metrics_port"]),
            errors={ERRORS[code][0]: _error(code) for code in HAPROXY_ERRORS},
        )
        errors = {code: {"status": status, "body": _error(code)} for code, (status, _) in ERRORS.items()}
        settings = {
            "haproxy": f"{planned.stack}/bin/haproxy",
            "libraries": f"{planned.stack}/lib",
            "work": str(planned.work),
            "secrets": {name: str(planned.secret_file(name)) for name in (*self.secrets(), OWN_KEY, layout.ROUTES)},
            "routes": {"own_client": OWN_CLIENT, "largest": largest, "errors": errors},
        }
        files = {"haproxy.cfg": config, "gateway.json": json.dumps(settings, indent=1)}
        files |= {name: launcher(name) for name in (CONTROL, "gateway.lua")}
        reload = Reload(
            files, self._control(planned, "reload"), tuple(self.secrets()), self._control(planned, "update")
        )
        return Process(list(self._control(planned, "start")), {}, {}, reload=reload)

    def _control(self, planned: PlannedService, action: str) -> tuple[str, ...]:
        return f"{planned.stack}/bin/python", f"{planned.files}/{CONTROL}", action

    def pools(self, planned: PlannedService) -> list[str]:
        return ["all models, through a gateway"]

    def drain_action(self, planned: PlannedService) -> Trial:
        command = list(self._control(planned, "drain"))
        return trial(routing.drain, planned.host)(command, planned.layout.user, timeout=self.drain_timeout)

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        return [self.page_trial(planned)]

    def remarks(self, planned: PlannedService) -> Iterator[PlanProblem]:
        with suppress(Invalid):  # a deploy refuses it
            left, end = end_of(self.tls.chain(planned.workspace)[0]) if self.tls else (None, "")
            if left and 0 <= left.days < WARNING_DAYS:
                yield PlanProblem(CERTIFICATE_CHECK, f"the certificate of {self.name} {end}", RENEW)

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        """A deploy judges each replica by itself."""
        return iter(())

    def public_url(self, planned: PlannedService, address: str | None) -> str:
        """`address` is its host's. Of the ways to name that, one that the certificate is for comes first."""
        names = [one for one in ([address, planned.host] if is_wildcard(self.listen) else [self.listen]) if one]
        with suppress(Invalid):
            names = [one for one in names if self.tls and self.tls.is_for(planned.workspace, one)] or names
        return f"{self.scheme}://{with_port(names[0].replace('@local', LOOPBACK), planned.port)}"

    def advice(self, planned: PlannedService, address: str | None) -> str:
        url = self.public_url(planned, address)
        note = f" (only from {planned.host}, since it has no listen)" if is_loopback(self.listen) else ""
        with suppress(Invalid):
            if self.tls and not self.tls.is_for(planned.workspace, urlsplit(url).hostname or ""):
                note += f" (its certificate is for {', '.join(self.tls.names(planned.workspace)) or 'no name'})"
        return f"The URL for OpenAI clients: {url}/v1{note}"

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        yield from super().trials(planned)
        if planned.listener:
            metrics = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.metrics_listen, self.metrics_listen)
            yield trial(gateway.routes, planned.host, ROUTES, read_by=(ROUTES_CHECK, CERTIFICATE_CHECK))(
                url=planned.url,
                metrics_url=f"http://{with_port(metrics, planned.ports['metrics_port'])}",
                key={"file": self.key_file(planned)},
                timeout=30,
            )

    def relay_trial(
        self, planned: PlannedService, model: str, backends: Backends, task: str
    ) -> Trial[Generation] | Trial[Embedding]:
        server = planned.url, self.page, list(self.page_statuses), model
        key, sample = self.trial_key(planned), backends[0].spec.sample
        if task == GENERATE:
            relay = trial(openai.generate, planned.host, GENERATION.of(model))
            return relay(*server, sample.prompt, key, sample.timeout)
        return trial(openai.embed, planned.host, EMBEDDING.of(model))(*server, sample.texts, key, sample.timeout)

    def route_rests_on(self, planned: PlannedService, backends: Backends) -> list[tuple[PlannedService, str]]:
        return [(planned, ROUTES_CHECK)]
