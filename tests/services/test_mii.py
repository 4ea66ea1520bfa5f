import json

import pytest

from gpufleet.agent.core.common import HostError
from gpufleet.agent.trials.mii import generate
from tests.fakes import WORKER, FakeFleet, driver, plan_of, sized
from tests.support import http_server


def options(service):
    return json.loads(service.process.files["mii.json"])


def test_gpus_go_through_device_map_and_the_stack_gets_its_ops_and_packages():
    plan = plan_of({"mii": [WORKER | {"gpu_count": 4, "replicas": 2}]}, driver=driver([39000] * 3 + [0] * 5))
    (service,) = plan.services
    assert (options(service)["device_map"], options(service)["tensor_parallel"]) == ({"localhost": [[3, 4], [5, 6]]}, 2)
    assert "CUDA_VISIBLE_DEVICES" not in service.process.env
    assert {"fused_adam", "inference_core_ops", "ragged_device_ops", "ragged_ops"} <= set(plan.stack.build.ops)
    assert plan.stack.lock.version_of("deepspeed-mii") == "0.3.3"


def test_no_two_services_get_the_same_port():
    services = [WORKER | {"name": name, "gpu_count": 2, "replicas": 2} for name in "ab"]
    plan = plan_of(
        {"mii": services}, driver=driver([0] * 4), listeners=[{"address": "10.0.0.1", "port": 50052, "uid": 0}]
    )
    assert [sorted(port for _, port in one.spec.all_ports(one.ports)) for one in plan.services] == [
        [25555, 25556, 29500, 29600, 50053, 50054, 50055, 51080],
        [25557, 25558, 29501, 29601, 50056, 50057, 50058, 51081],
    ]


@pytest.mark.parametrize(
    ("data", "snapshot", "check", "words"),
    [
        ({}, {"driver": driver([0, 0], capability=(7, 5))}, "gpu.arch", "8.0 to 9.0"),
        ({}, {"driver": driver([0, 0], capability=(10, 0))}, "gpu.arch", "8.0 to 9.0"),
        ({}, {"models": sized(family="gpt2")}, "mii.generate", "does not serve gpt2 models"),
        ({}, {"models": sized(heads=9)}, "mii.generate", "9 attention heads cannot be split over 2"),
        ({}, {"models": sized(70 * 10**9)}, "gpu.memory", "on each of GPU 0,1"),
        ({}, {"driver": driver([0, 0], "515.105.01")}, "toolkit.files", "cu117 has no nvcc"),
        ({"device": "cpu", "mii": [WORKER]}, {}, "mii.generate", "cannot serve on a CPU"),
    ],
)
def test_what_it_cannot_serve_is_refused_in_the_plan(data, snapshot, check, words):
    plan = plan_of({"mii": [WORKER | {"gpu_count": 2}]} | data, **{"driver": driver([0, 0])} | snapshot)
    assert [(problem.check, words in problem.message) for problem in plan.problems] == [(check, True)]


def test_it_picks_the_gpus_that_it_has_kernels_for():
    gpus = driver([0, 0])
    gpus.gpus[0].name, gpus.gpus[0].capability = "T4", (7, 5)
    assert [gpu.index for gpu in plan_of({"mii": [WORKER]}, driver=gpus).services[0].gpus] == [1]


def test_generate_is_judged_by_its_text():
    fleet = FakeFleet({"h": {"mii": [WORKER]}}, driver=driver(), models=sized())
    assert fleet.said("mii.generate").startswith("pass")
    fleet.results["h", "w", "generate"] = {"text": "!!!!!!!!"}
    assert "garbage" in fleet.only_fault("fail", "h", "mii.generate")
    fleet.results["h", "w", "generate"] = {"error": "HTTP 500"}
    assert "whatever /healthz says" in fleet.only_fault("fail", "h", "mii.generate")


def test_a_gateway_beyond_loopback_is_a_warning():
    fleet = FakeFleet({"h": {"mii": [WORKER | {"listen": "0.0.0.0"}]}}, driver=driver(), models=sized())
    assert "/terminate" in fleet.only_fault("warn", "h", "host.ports")


@pytest.mark.parametrize("reply", [(500, {}), (200, []), (200, [{"generated_text": "1", "finish_reason": "none"}])])
def test_an_answer_that_is_no_finished_generation(reply):
    with http_server(lambda request: reply) as url, pytest.raises(HostError):
        generate(url, "x", 5)


@pytest.mark.parametrize(
    ("keys", "memory"),
    [({}, {"mode": "reserve", "size": 3 << 30}), ({"share_gpus": True}, {"mode": "allocate", "size": 64})],
)
def test_its_cache_leaves_room_for_others(keys, memory):
    own = {"config": {"inference_engine_config": {"state_manager": {"max_context": 99}}}}
    (service,) = plan_of({"mii": [WORKER | keys | own]}, driver=driver()).services
    assert options(service)["inference_engine_config"] == {
        "state_manager": {"max_context": 99, "memory_config": memory}
    }
