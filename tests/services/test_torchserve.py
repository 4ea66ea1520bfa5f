import json

import pytest

from gpufleet.plan.build import make_plan
from gpufleet.services.rendering import java_property
from tests.lab.fleet import write_echo_archive
from tests.paper import TORCHSERVE, PaperFleet, bare, driver, fleet_of
from tests.support import ROOT


def described(service, workspace=ROOT, device="cpu", **snapshot):
    fleet = fleet_of({"h": {"device": device, "torchserve": [service]}}, workspace)
    process = make_plan(fleet, {"h": bare(**snapshot)})["h"].services[0].process
    return process, dict(line.split("=", 1) for line in process.files["config.properties"].splitlines()[1:])


def test_gpu_settings_are_one_consistent_set():
    process, properties = described(TORCHSERVE | {"gpus": "3-7"}, device="cuda", driver=driver([39000] * 3 + [0] * 5))
    assert (process.env["CUDA_DEVICE_ORDER"], process.env["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", "3,4,5,6,7")
    assert properties["number_of_gpu"] == properties["default_workers_per_model"] == "5"


def test_on_a_cpu_it_takes_no_card():
    process, properties = described(TORCHSERVE)
    assert properties["number_of_gpu"] == "0"
    assert "CUDA_VISIBLE_DEVICES" not in process.env


def test_listen_opens_inference_alone_and_tokens_stay_on():
    _, properties = described(TORCHSERVE | {"listen": "0.0.0.0"})
    assert [key for key, value in properties.items() if "0.0.0.0" in value] == ["inference_address"]
    assert (properties["disable_token_authorization"], properties["enable_model_api"]) == ("false", "false")


def test_workers_are_set_under_the_archives_own_version(tmp_path):
    write_echo_archive(tmp_path / "e.mar")
    _, properties = described({"name": "ts", "models": {"e": {"archive": "e.mar", "workers": 3}}}, tmp_path)
    assert json.loads(properties["models"]) == {"e": {"2.5": {"minWorkers": 3, "maxWorkers": 3}}}


def test_an_edited_handler_is_a_changed_setting(tmp_path):
    (tmp_path / "h.py").write_text("one")
    service = {"name": "ts", "models": {"m": {"handler": "h.py"}}}
    fleet = PaperFleet({"h": {"device": "cpu", "torchserve": [service]}}, tmp_path)
    assert not fleet.changes("h").starts
    (tmp_path / "h.py").write_text("another")
    assert list(fleet.changes("h").starts) == ["ts"]


@pytest.mark.parametrize(
    ("value", "written"),
    [("a\nb=c", r"a\u000ab=c"), ("C:\\x", r"C:\\x"), (" é😀", r"\ \u00e9\ud83d\ude00"), (False, "false")],
)
def test_a_property_stays_one_value(value, written):
    assert java_property(value) == written
