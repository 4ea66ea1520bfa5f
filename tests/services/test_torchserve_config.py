"""What TorchServe is given for `config` and `workers`. tests/lab/test_torchserve.py asks it what it made of that."""

import json

import pytest
import yaml

from tests.fakes import driver, plan_of
from tests.lab.fleet import write_echo_archive
from tests.services.test_torchserve import HANDLER, described

TIMEOUTS = {"startupTimeout": 600, "responseTimeout": 120}


def settings(folder, own, keys, **service):
    write_echo_archive(folder / "e.mar", yaml=own)
    process, _ = described({"name": "ts", "models": {"e": {"archive": "e.mar", **keys}}, **service}, folder)
    return yaml.safe_load(process.files["e.yaml"])


def test_config_goes_over_the_archives_yaml_key_by_key(tmp_path):
    own = "batchSize: 16\nmaxBatchDelay: 5\nhandler: {a: 1, b: 1}\n"
    config = {"batchSize": "4", "useJobTicket": "True", "handler": {"b": 2}}
    wanted = {"batchSize": 4, "maxBatchDelay": 5, "useJobTicket": True, "handler": {"a": 1, "b": 2}}
    assert settings(tmp_path, own, {"config": config}) == TIMEOUTS | wanted | {"minWorkers": 1, "maxWorkers": 1}


@pytest.mark.parametrize(
    ("own", "keys", "wanted"),
    [
        ("minWorkers: 3\nmaxWorkers: 5", {}, (3, 5)),
        ("minWorkers: 3\nmaxWorkers: 5", {"workers": 2}, (2, 2)),
        ("minWorkers: 3\nmaxWorkers: 5", {"workers": [1, 9]}, (1, 9)),
        ("minWorkers: 3\nmaxWorkers: 5", {"config": {"minWorkers": 7}}, (7, 7)),
        ("minWorkers: 3\nmaxWorkers: 5", {"config": {"maxWorkers": 2}}, (2, 2)),
        ("minWorkers: 3", {}, (1, 1)),
        (None, {"config": {"minWorkers": 2}}, (2, 2)),
        (None, {"config": {"maxWorkers": 4}}, (1, 4)),
    ],
)
def test_the_inventorys_workers_win(tmp_path, own, keys, wanted):
    found = settings(tmp_path, own, keys)
    assert (found["minWorkers"], found["maxWorkers"]) == wanted


def test_the_services_defaults_reach_a_model_that_has_a_yaml(tmp_path):
    properties = {"default_response_timeout": "300", "default_workers_per_model": 3}
    wanted = {"batchSize": 2, "startupTimeout": 900, "responseTimeout": 300, "minWorkers": 3, "maxWorkers": 3}
    assert settings(tmp_path, "batchSize: 2", {}, start_timeout=900, properties=properties) == wanted


@pytest.mark.parametrize(
    "workers",
    [
        *([2, 4], (2, 4), ["2", "4"], range(2, 5), "2-4", "2 - 4", "2..4", "2:4", "2,4", "2 to 4"),
        *({"min": 2, "max": 4}, {"minWorkers": 2, "maxWorkers": 4}, {"max_workers": 4, "min_workers": 2}),
    ],
)
def test_a_range_is_taken_as_people_write_it(workers):
    _, properties = described({"name": "ts", "models": {"m": HANDLER | {"workers": workers}}})
    assert json.loads(properties["models"]) == {"m": {"1.0": {"minWorkers": 2, "maxWorkers": 4}}}


def test_config_makes_a_finished_archive_parallel_or_less_so(tmp_path):
    write_echo_archive(tmp_path / "e.mar", yaml="parallelType: tp\ntorchrun: {nproc-per-node: 4}")

    def plan(**keys):
        service = {"name": "ts", "gpus": "0,1", "models": {"e": {"archive": "e.mar", **keys}}}
        return plan_of({"torchserve": [service]}, tmp_path, driver=driver([0, 0]))

    assert "`config.parallelLevel`" in plan().problems[0].fix
    mended = plan(config={"parallelLevel": 2})
    found = yaml.safe_load(mended.services[0].process.files["e.yaml"])
    assert (mended.problems, found["torchrun"]["nproc-per-node"], found["deviceIds"]) == ([], 2, [0, 1])
    assert "asks for 2 workers of 2 GPUs each" in plan(config={"parallelLevel": 2}, workers=2).problems[0].message


def test_a_setting_that_neither_torchserve_nor_the_archive_knows_is_noted(tmp_path):
    write_echo_archive(tmp_path / "e.mar", yaml="greeting: hello")
    model = {"archive": "e.mar", "sample": "x", "config": {"greeting": "hi", "timeout": 5}}
    plan = plan_of({"device": "cpu", "torchserve": [{"name": "ts", "models": {"e": model}}]}, tmp_path)
    assert (plan.problems, [note.message[-19:] for note in plan.notes]) == ([], ["the setting timeout"])


@pytest.mark.parametrize(
    ("model", "properties", "words"),
    [
        ({"config": {"batch_size": 4}}, {}, "models.m.config.batch_size: TorchServe would pass over this key"),
        ({"config": {"maxBatchDelay": 0}}, {}, "models.m.config.maxBatchDelay: 0 is not allowed"),
        ({"config": {"minWorkers": 0, "maxWorkers": "many"}}, {}, "config.minWorkers: 0 is not allowed"),
        ({"config": {"torchrun": {"max-restarts": 1}}}, {}, "config.torchrun.max-restarts: TorchServe has no such"),
        ({"config": {"minWorkers": 3}, "workers": 2}, {}, "it contradicts workers"),
        ({}, {"batch_size": 8}, "properties.batch_size: TorchServe has no such property"),
        ({}, {"install_py_dep_per_model": True}, "properties.install_py_dep_per_model: it is left out"),
    ],
)
def test_a_mistake_that_an_earlier_release_took_is_a_note(model, properties, words):
    models = {"m": {"handler": "image_classifier", "sample": "x"} | model}
    plan = plan_of({"device": "cpu", "torchserve": [{"name": "ts", "models": models, "properties": properties}]})
    assert (bool(plan.release), words in plan.notes[0].message) == (True, True)
    assert "install_py_dep" not in plan.services[0].process.files["config.properties"]


def test_an_archives_yaml_that_cannot_be_read_is_a_note(tmp_path):
    write_echo_archive(tmp_path / "m.mar", yaml="batchSize: 2\nhandler:\n  threshold: 0.9\n   labels: x\n")
    host = {"device": "cpu", "torchserve": [{"name": "ts", "models": {"m": {"archive": "m.mar", "sample": "x"}}}]}
    (note,) = plan_of(host, tmp_path).notes
    assert "own.yaml in m.mar is no YAML of settings (line 4), so none of it applies" in note.message
