"""Which lines an inventory may add to TorchServe's config.properties."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import AfterValidator

from gpufleet.services.torchserve_config import MOST_WORKERS, meant_key
from gpufleet.settings import Invalid, Name, Text, whole_number

Value = bool | int | float | Text
INSTALLS = "install_py_dep_per_model"

# Those that gpufleet sets, each with what to do instead.
RESERVED = {
    "inference_address": "Use `listen` and `port`.",
    "inference_port": "Use `port`.",
    "(management|metrics)_(address|port)": "Use `management_port` or `metrics_port`. Both stay on loopback.",
    "grpc_(inference|management|metrics)_(address|port)": "Use `grpc_port` or `grpc_management_port`.",
    "model_store|load_models|model_snapshot": "Name the models under `models`.",
    "models": 'Give each model its own, as in "workers": [2, 4] and "config": {"batchSize": 8}.',
    "number_of_gpu": "Use `gpus` or `gpu_count`.",
    "disable_token_authorization": "Remove it. `invoke key` prints the key, and `api_key` sets it.",
    "enable_envvars_config": "Remove it, and give each setting under `properties`.",
}
# gpufleet passes these on to models that have a YAML.
NUMBERS = {
    "default_workers_per_model": whole_number(0, MOST_WORKERS),
    "default_response_timeout": whole_number(1, 999_999_999),
    "default_startup_timeout": whole_number(1, 999_999_999),
}


def _checked(key: str, value: Value) -> Value:
    for pattern, fix in RESERVED.items():
        if re.fullmatch(pattern, key):
            raise Invalid("gpufleet sets this property", fix)
    if key == "token_expiration_min" and not re.fullmatch(r"(?=.*[1-9])[0-9]*\.?[0-9]+", str(value)):
        raise Invalid(f"{value!r} is not allowed", "Give a number of minutes above 0.")
    return NUMBERS[key](value) if key in NUMBERS else value


def without_effect(properties: Mapping[str, Value]) -> Iterator[Invalid]:
    for key, value in properties.items():
        if key == INSTALLS and str(value).lower() == "true":
            fix = "Remove it. A model's `requirements`, or else its archive's, are checked against the service's stack."
            yield Invalid("it is left out: a stack is locked, and nothing is installed at a start", fix, key=key)
        elif key not in (*NUMBERS, "job_queue_size") and (meant := meant_key(key)):
            yield Invalid("TorchServe has no such property", f'Give each model "config": {{"{meant}": ...}}.', key=key)


def _properties(given: dict[str, Value]) -> dict[str, Value]:
    found = {}
    for key, value in given.items():
        try:
            found[key] = _checked(key, value)
        except Invalid as error:
            raise Invalid(str(error), error.fix, key=key) from None
    return found


Properties = Annotated[dict[Name, Value], AfterValidator(_properties)]
