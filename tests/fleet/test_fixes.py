"""A fix names only keys that exist, and following it ends the refusal."""

import ast
import re
from typing import get_args

import pytest
from pydantic import BaseModel

from gpufleet.fleet.host import HostSettings
from gpufleet.services import KINDS
from gpufleet.services.mii import OPTIONS
from gpufleet.services.torchserve_config import KEYS
from tests.fakes import fleet_of
from tests.fleet.test_inventory import only_mistake, torchserve
from tests.support import ROOT

SOURCES = [
    path for folder in ("src/gpufleet/services", "src/gpufleet/plan", "checks") for path in (ROOT / folder).glob("*.py")
]
CONFIG = {"torchserve": KEYS, "mii": OPTIONS}
# As in `config.batchSize` and "workers": 2.
NAMED_KEY = re.compile(r'`([a-z]\w*)(?:\.[\w.-]*)?`|"([a-z]\w*)": ')


def keys_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(keys_in(field.annotation) for field in fields.values()))
    return set().union(*map(keys_in, get_args(annotation)))


def messages_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [text for text in texts if isinstance(text, str)]


def test_every_key_that_a_message_names_is_one_of_the_host_or_of_that_kind():
    named, unknown = set(), set()
    for path in SOURCES:
        kinds = [kind for kind in KINDS if kind.kind.split("_")[0] in path.stem] or KINDS
        known = {"serve", "kind"}.union(*map(keys_in, [HostSettings, *kinds]), *(CONFIG.get(k.kind, ()) for k in kinds))
        words = {one or other for text in messages_of(path) for one, other in NAMED_KEY.findall(text)}
        named |= words
        unknown |= {(path.name, word) for word in words - known}
    assert not unknown
    assert {"requirements", "share_gpus", "batchSize"} <= named


def model(**keys):
    return {"models": {"m": {"archive": "m.mar", **keys}}}


def config(**keys):
    return model(config=keys)


def properties(**keys):
    return {"properties": keys}


@pytest.mark.parametrize(
    ("wrong", "place", "words", "mended"),
    [
        (model(batch_size=8), "m.batch_size", '"config": {"batchSize"', config(batchSize=8)),
        (model(maxBatchDelay=8), "m.maxBatchDelay", '"config": {"maxBatchDelay"', config(maxBatchDelay=8)),
        (model(max_workers=4), "m.max_workers", '"workers": [2, 4]', model(workers=[2, 4])),
        (model(requirements_file="r.txt"), "m.requirements_file", "'requirements'", model(requirements="r.txt")),
        (model(requirements="a>=1"), "m.requirements", "Give a list", model(requirements=["a>=1"])),
        (model(requirements=["./a"]), "m.requirements", "released package", model(requirements=["a"])),
        (model(handler="h.py"), "m.handler", "Remove archive or handler", model()),
        *[
            (model(workers=bad), "m.workers", "[2, 4]", model(workers=[2, 4]))
            for bad in (0, True, 1.5, -1, "auto", "4-2", [], [0, 2], [1, 2, 3], {"min": 1}, 257)
        ],
        (model(workers=2, config={"minWorkers": 3}), "config.minWorkers", "Remove it", model(workers=2)),
        (config(minWorkers=3, maxWorkers=2), "config.maxWorkers", "Raise it", config(minWorkers=3, maxWorkers=3)),
        (config(batch_size=8), "config.batch_size", "'batchSize'", config(batch_size=8, batchSize=8)),
        (config(responseTimout=8), "config.responseTimout", "'responseTimeout'", config(responseTimeout=8)),
        *[
            (config(maxBatchDelay=bad), "config.maxBatchDelay", "whole number from 1", config(maxBatchDelay=1))
            for bad in (0, -1, 0.5, True, None, "50ms", 2**31)
        ],
        (config(deviceType="cuda"), "config.deviceType", "cpu, gpu", config(deviceType="gpu")),
        (config(torchrun={"nproc_per_node": 2}), "torchrun.nproc_per_node", "'nproc-per-node'", config(torchrun={})),
        (properties(models="{}"), "properties.models", '"config": {"batchSize": 8}', config(batchSize=8)),
        (properties(number_of_gpu=2), "properties.number_of_gpu", "`gpu_count`", {"gpu_count": 2}),
        (properties(inference_address="x"), "properties.inference_address", "`listen`", {"listen": "0.0.0.0"}),
        (properties(grpc_inference_port=1), "properties.grpc_inference_port", "`grpc_port`", {"grpc_port": 7000}),
        (properties(disable_token_authorization=True), "authorization", "`api_key`", {"api_key": {"env": "KEY"}}),
        (properties(token_expiration_min="never"), "_min", "minutes", properties(token_expiration_min=0.5)),
        (properties(token_expiration_min=5) | {"api_key": {"env": "K"}}, "_min", "Remove", {"api_key": {"env": "K"}}),
    ],
)
def test_a_refusal_of_torchserves_settings_leads_to_ones_that_are_taken(wrong, place, words, mended):
    mistake = only_mistake({"h": torchserve(**wrong)})
    assert mistake.key.endswith(place)
    assert words in mistake.fix
    assert fleet_of({"h": torchserve(**mended)}).services["h"]


def test_a_flag_that_gpufleet_decides_points_at_a_key_of_its_kind():
    pointers = [(kind, key) for kind in KINDS for key in kind.reserved_flags.values() if re.fullmatch(r"\w+", key)]
    assert pointers
    assert [(kind.kind, key) for kind, key in pointers if key not in keys_in(kind) | keys_in(HostSettings)] == []
