import json

import pytest
import yaml

from gpufleet.errors import UsageError
from gpufleet.plan.batches import Schedule
from gpufleet.plan.build import make_plan
from gpufleet.services.rendering import java_property
from tests.fakes import TORCHSERVE, FakeFleet, bare, driver, fleet_of, plan_of, sized
from tests.lab.fleet import write_echo_archive
from tests.support import ROOT


def described(service, workspace=ROOT, device="cpu", **snapshot):
    fleet = fleet_of({"h": {"device": device, "torchserve": [service]}}, workspace)
    process = make_plan(fleet, {"h": bare(**snapshot)})["h"].services[0].process
    return process, dict(line.split("=", 1) for line in process.files["config.properties"].splitlines()[1:])


def test_gpu_settings_are_one_consistent_set():
    process, properties = described(TORCHSERVE | {"gpus": "3-7"}, device="cuda", driver=driver([39000] * 3 + [0] * 5))
    assert (process.env["CUDA_DEVICE_ORDER"], process.env["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", "3,4,5,6,7")
    assert properties["number_of_gpu"] == properties["default_workers_per_model"] == "5"


BUSY = {"device": "cuda", "driver": driver([39000] * 3 + [0] * 5)}
HANDLER = {"handler": "image_classifier"}


def seated(models, workspace=ROOT, gpus="3-7"):
    process, properties = described({"name": "ts", "gpus": gpus, "models": models}, workspace, **BUSY)
    settings = {name: yaml.safe_load(process.files[f"{name}.yaml"]) for name in models}
    seats = {name: (one.get("deviceIds"), one["minWorkers"]) for name, one in settings.items()}
    return process.env.get("CUDA_VISIBLE_DEVICES"), int(properties["number_of_gpu"]), seats


def test_beside_a_parallel_model_every_model_gets_physical_ids():
    models = {
        "pair": HANDLER | {"config": {"parallelType": "tp", "torchrun": {"nproc-per-node": 2}}},
        "whole": HANDLER | {"config": {"parallelType": "custom"}},
        "plain": HANDLER,
        "placed": HANDLER | {"config": {"deviceIds": [0, 4]}, "workers": 4},
        "cpu": HANDLER | {"config": {"deviceType": "cpu"}},
    }
    every = [3, 4, 5, 6, 7]
    seats = {
        "pair": ([3, 4, 5, 6], 2),
        "whole": (every, 1),
        "plain": (every, 5),
        "placed": ([3, 7], 4),
        "cpu": (None, 1),
    }
    assert seated(models) == (None, 8, seats)


def test_an_ordinary_models_own_gpus_count_within_the_visible_ones():
    assert seated({"a": HANDLER | {"gpus": [6, f"GPU-{7:036}"]}}) == ("3,4,5,6,7", 5, {"a": ([3, 4], 2)})


def test_a_finished_archive_is_parallel_by_its_own_yaml(tmp_path):
    write_echo_archive(tmp_path / "p.mar", yaml="parallelType: PP\nparallelLevel: 2\ndeviceIds: [0, 9]\n")
    assert seated({"p": {"archive": "p.mar"}}, tmp_path, [4, 5]) == (None, 6, {"p": ([4, 5], 1)})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"gpus": [2]}, "asks for GPU 2, but ts has GPU 3,4"),
        ({"config": {"parallelType": "tp", "parallelLevel": 4}}, "spans 4 GPUs"),
    ],
)
def test_a_model_that_would_leave_its_services_gpus_is_refused(model, words):
    plan = plan_of(
        {"torchserve": [{"name": "ts", "gpus": "3,4", "models": {"m": HANDLER | model}}]}, driver=BUSY["driver"]
    )
    assert [words in problem.message for problem in plan.problems] == [True]


@pytest.mark.parametrize(("workers", "fits"), [(2, True), (3, False)])
def test_each_worker_holds_a_copy_of_the_weights(workers, fits):
    service = {"name": "ts", "models": {"m": HANDLER | {"model": "org/model", "workers": workers}}}
    assert (not plan_of({"torchserve": [service]}, driver=driver(), models=sized()).problems) == fits


def test_on_a_cpu_it_takes_no_gpu():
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
    fleet = FakeFleet({"h": {"device": "cpu", "torchserve": [service]}}, tmp_path)
    assert not fleet.changes("h").starts
    (tmp_path / "h.py").write_text("another")
    assert list(fleet.changes("h").starts) == ["ts"]


@pytest.mark.parametrize(
    ("value", "written"),
    [("a\nb=c", r"a\u000ab=c"), ("C:\\x", r"C:\\x"), (" é😀", r"\ \u00e9\ud83d\ude00"), (False, "false")],
)
def test_a_property_stays_one_value(value, written):
    assert java_property(value) == written


def test_models_with_few_workers_are_spread_over_the_gpus():
    one = HANDLER | {"model": "org/model", "workers": 1}
    service = {"name": "ts", "gpu_count": 3, "models": dict.fromkeys("abc", one)}
    assert not plan_of({"torchserve": [service]}, driver=driver([0] * 3, total_mib=24576), models=sized()).problems
    single = HANDLER | {"workers": 1}
    seats = seated({"a": single, "b": single, "own": HANDLER | {"config": {"deviceIds": [2]}}}, gpus="3-5")[2]
    assert seats == {"a": ([0, 1, 2], 1), "b": ([1, 2, 0], 1), "own": ([2], 1)}


def test_torchrun_alone_makes_an_archive_parallel(tmp_path):
    write_echo_archive(tmp_path / "p.mar", yaml="parallelType: tp\ntorchrun: {OMP_NUMBER_THREADS: 2}\n")
    assert seated({"p": {"archive": "p.mar"}}, tmp_path, [4, 5]) == (None, 6, {"p": ([4, 5], 2)})


def test_no_batch_takes_every_host_of_a_model():
    fake = FakeFleet({name: {"device": "cpu", "rollout_batch": "100%", "torchserve": [TORCHSERVE]} for name in "ab"})
    schedule = Schedule(fake.plan(), ["a", "b"], one_change=False)
    assert [batch for _, batch in schedule.batches(["a", "b"])] == [["a"], ["b"]]


def test_a_new_drain_timeout_is_recorded_without_a_restart():
    fake = FakeFleet({"h": {"device": "cpu", "torchserve": [dict(TORCHSERVE)]}})
    fake.snapshots["h"].services["ts"].drain_timeout = 120
    assert not fake.changes("h").release_is_due
    fake.hosts["h"]["torchserve"][0]["drain_timeout"] = 900
    assert (fake.changes("h").release_is_due, fake.changes("h").starts) == (True, {})


def test_the_inventorys_key_is_not_renewed():
    (service,) = plan_of({"device": "cpu", "torchserve": [TORCHSERVE | {"api_key": {"env": "KEY"}}]}).services
    assert service.spec.key_trial(service, "management", renew=True).arguments["renew"]
    with pytest.raises(UsageError, match="Change that secret"):
        service.spec.key_trial(service, "inference", renew=True)
