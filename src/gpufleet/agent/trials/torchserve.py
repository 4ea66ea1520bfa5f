"""Calls to TorchServe. /ping is asked only to try the key: it says Healthy with no working model."""

from __future__ import annotations

import base64
import json
import os
import re
import time
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..core import trust
from ..core.common import HostError, Json, run
from .judging import holds_nan
from .web import fetch, parse, refusal

if TYPE_CHECKING:
    from ..protocol.results import Examination, Files, Java, OwnKey, PredictionRequest, Requests, Result, ServedModel

CALL_SECONDS = 10
KEY_FILE_LIMIT = 64 << 10
MOST_SNAPSHOTS = 10000
# The keys of a model's YAML that the management API repeats as they were given.
REPORTED_SETTINGS = (
    "batchSize",
    "maxBatchDelay",
    "responseTimeout",
    "startupTimeout",
    "maxRetryTimeoutInSec",
    "clientTimeoutInMills",
)


class Client:
    def __init__(self, management: str, key_file: str | None, renew: bool = True) -> None:
        self.management = management
        self.key_file = key_file
        self.renew = renew
        self.renewed: set[str] = set()

    def _keys(self) -> Json:
        """The file is the service's, whoever runs that."""
        try:
            keys = json.loads(trust.text(self.key_file, KEY_FILE_LIMIT)) if self.key_file else {}
            return {kind: keys[kind] for kind in keys if re.fullmatch(r"[!-~]+", keys[kind]["key"])}
        except (ValueError, LookupError, TypeError, RecursionError):
            return {}

    def key(self, kind: str) -> str | None:
        """Renewing a key ends the old one, so only a key that has expired already is renewed."""
        keys = self._keys()
        if kind not in keys:
            return None
        # Both are UTC in ISO 8601, so they compare as text.
        now = time.strftime("%Y-%m-%dT%H:%M:%S.999", time.gmtime())
        if kind != "API" and keys[kind]["expiration time"].rstrip("Z") <= now:
            if not self.renew:
                raise _KeyExpired(f"its {kind} key has expired")
            fetch(f"{self.management}/token?type={kind}", CALL_SECONDS, token=keys["API"]["key"])
            self.renewed.add(kind)
            keys = self._keys()
        return str(keys[kind]["key"])

    def call(self, kind: str, url: str, timeout: float, method: str = "GET", body: Any = None) -> tuple[int, str]:
        for _ in range(2):  # it may expire between reading and use
            status, text = fetch(url, timeout, method, body, self.key(kind))
            if status != 400 or "Token Auth" not in text:
                return status, text
        raise _KeyRefused(f"it refuses the {kind} key in {self.key_file}" if self._keys() else "its key cannot be read")


class _KeyRefused(HostError):
    pass


class _KeyExpired(_KeyRefused):
    pass


def _describe(client: Client, name: str) -> ServedModel:
    # TorchServe takes any URL with "/token" in it for a call to renew a key.
    url = f"{client.management}/models/{re.sub('^token', '%74oken', name)}"
    status, text = client.call("management", url, CALL_SECONDS)
    if status == 404:
        return {"registered": False, "wanted": 0, "workers": []}
    model = parse(url, status, text)[0]
    return {
        "registered": True,
        "wanted": model["minWorkers"],
        "workers": [entry["status"] for entry in model["workers"]],
        "settings": {key: model[key] for key in REPORTED_SETTINGS if key in model},
    }


def _predict(client: Client, url: str, sample: PredictionRequest) -> Result:
    body = base64.b64decode(sample["base64"]) if "base64" in sample else sample["json"]
    try:
        status, text = client.call("inference", url, sample["timeout"], "POST", body)
    except _KeyRefused:
        raise
    except HostError as failure:
        return {"error": failure.message}
    if status != 200:
        return {"error": refusal(url, status, text).message}
    if sample.get("refuse_nan") and holds_nan(text):
        return {"error": f"it answered {' '.join(text.split())[:200]!r}, which holds NaN"}
    if sample["expect"] not in text:
        return {"error": f"it answered {text[:200]!r}, which lacks {sample['expect']!r}"}
    return {"error": None}


def examine(
    url: str,
    management: str,
    key_file: str | None,
    samples: Requests,
    timeout: float,
    try_keys: bool = True,
    given_key_file: str | None = None,
) -> Examination:
    """Each model's workers and, where one is READY and the model has a sample, a prediction.

    Without `try_keys`, the keys are only used: none is tried for its own sake, or renewed. `given_key_file` has the
    inference key that the inventory gave it.
    """
    client = Client(management, key_file, renew=try_keys)
    try:
        if try_keys:
            client.call("inference", f"{url}/ping", CALL_SECONDS)
            client.call("management", f"{management}/models", CALL_SECONDS)
        models = {name: _describe(client, name) for name in samples}
        for name, model in models.items():
            sample = samples[name]
            if sample and "READY" in model["workers"]:
                model["prediction"] = _predict(client, f"{url}/predictions/{name}", sample)
    except _KeyRefused as refused:
        return {"key_refused": refused.message, "expired": isinstance(refused, _KeyExpired), "models": {}}
    open_to_all = try_keys and fetch(f"{url}/ping", CALL_SECONDS)[0] != 400
    given = trust.text(given_key_file, KEY_FILE_LIMIT) if given_key_file and try_keys else None
    return {
        "key_refused": None,
        "renewed": sorted(client.renewed),
        "replaced": bool(given and given != client.key("inference")),
        "open": open_to_all,
        "models": models,
    }


def ready(
    url: str, management: str, key_file: str | None, samples: Requests, timeout: float, try_keys: bool = True
) -> Result:
    found = examine(url, management, key_file, dict.fromkeys(samples), timeout, try_keys)
    if found.get("expired"):  # so it has run for long, and may not be asked without a renewal
        return {}
    if found["key_refused"]:
        raise HostError(found["key_refused"])
    for name, model in found["models"].items():
        if not model["registered"]:  # archives are read before the ports open, so this will not change
            return {"error": f"TorchServe could not read the archive of {name}", "patience": 0}
        if model["workers"].count("READY") < max(1, model["wanted"]):
            raise HostError(f"the workers of {name} are not READY")
    models = examine(url, management, key_file, samples, timeout, try_keys)["models"]
    for name in (name for name in samples if samples[name]):
        prediction = models[name].get("prediction") if name in models else None
        if prediction is None:
            raise HostError(f"the sample of {name} could not be tried")
        if prediction["error"]:
            return {"error": f"{name} fails its sample: {prediction['error']}", "patience": 0}
    return {}


def key(management: str, key_file: str | None, kind: str, timeout: float, renew: bool = False) -> OwnKey:
    client = Client(management, key_file)
    client.call("management", f"{management}/models", timeout)
    old = client.key(kind)
    if renew and old:
        client.call("API", f"{management}/token?type={kind}", timeout)
        if client.key(kind) == old:
            raise HostError(f"it did not renew its {kind} key")
    return {"key": client.key(kind)}


def java(program: str, timeout: float, found: bool = False) -> Java:
    output = run([program, "-XX:-UsePerfData", "-version"], timeout, found=found)
    version = re.search(r'version "(?:1\.)?(\d+)', output)
    if version is None:
        raise HostError(f"{program} names no version")
    return {"major": int(version.group(1))}


def snapshots(folder: str, timeout: float) -> Files:
    try:
        with trust.entered(folder) as entered, os.scandir(entered) as entries:
            names = [entry.name for entry in islice(entries, MOST_SNAPSHOTS)]
    except (FileNotFoundError, NotADirectoryError):
        names = []
    return {"files": sorted(name for name in names if name.endswith(".cfg"))}
