import pytest

from gpufleet.plan.refusals import missing_dependencies, missing_inputs, refusals
from gpufleet.snapshot.hardware import Driver
from gpufleet.snapshot.host import Listener
from gpufleet.snapshot.stacks import Change
from tests.fakes import TORCHSERVE, FakeFleet, bare, driver, flag, fleet_of, plan_of, three_hosts, workers


def test_one_host_binds_only_loopback():
    plan = plan_of(workers({}) | {"device": "cpu", "fastchat_api": {}, "fastchat_web": {}, "torchserve": [TORCHSERVE]})
    assert {service.bind for service in plan.services} == {"127.0.0.1"}


def test_a_port_that_a_peer_needs_binds_the_hosts_address():
    plan = FakeFleet(three_hosts()).plan()
    assert [service.bind for service in plan["ctl"].services] == ["192.0.2.1", "127.0.0.1"]
    worker = plan["one"].services[0]
    assert flag(worker, "--host") == "192.0.2.2"
    assert flag(worker, "--worker-address") == "http://192.0.2.2:21002"
    assert flag(worker, "--controller-address") == "http://192.0.2.1:21001"


def test_an_ipv6_address_is_bracketed():
    hosts = three_hosts()
    hosts["ctl"]["address"] = "2001:db8::1"
    assert flag(FakeFleet(hosts).plan()["one"].services[0], "--controller-address") == "http://[2001:db8::1]:21001"


@pytest.mark.parametrize(
    ("found", "words"),
    [({"ip": "127.0.1.1"}, "is loopback on the host"), ({"error": "not an address"}, "not an address")],
)
def test_a_name_that_the_host_cannot_serve_on_is_refused(found, words):
    hosts = three_hosts()
    hosts["ctl"]["address"] = "ctl"
    (problem,) = FakeFleet(hosts, addresses={"ctl": found}).plan()["ctl"].problems
    assert problem.check == "host.address"
    assert words in problem.message


def test_a_deployed_worker_remembers_its_silent_controller_and_a_new_one_is_refused():
    fleet = FakeFleet(three_hosts())
    del fleet.snapshots["ctl"]
    assert not fleet.changes("one").release_is_due
    fleet.snapshots = {"one": bare(2)}
    assert refusals(fleet.changes("one"))[0].silent_peer == "ctl"


def test_a_new_worker_restarts_nothing_on_other_hosts():
    fleet = FakeFleet(three_hosts())
    fleet.hosts["three"] = fleet.hosts["one"]
    fleet.snapshots["three"] = bare(4)
    assert [name for name in fleet.hosts if fleet.changes(name).release_is_due] == ["three"]


def test_a_users_proxy_exempts_the_peers():
    hosts = three_hosts()
    hosts["one"]["fastchat_workers"][0]["env"] = {"http_proxy": "http://127.0.0.1:9", "NO_PROXY": ".corp"}
    env = FakeFleet(hosts).plan()["one"].services[0].process.env
    assert env["no_proxy"] == env["NO_PROXY"] == ".corp,localhost,127.0.0.1,192.0.2.1,192.0.2.2"


def test_further_instances_take_the_next_free_ports():
    data = workers({}, {"port": 21003}, {}) | {"device": "cpu", "torchserve": [TORCHSERVE, TORCHSERVE | {"name": "b"}]}
    plan = plan_of(data, listeners=[{"address": "0.0.0.0", "port": 8084, "uid": 0}])
    assert [sorted(service.ports.values()) for service in plan.services[1:]] == [
        [21002],
        [21003],
        [21004],
        [7070, 7071, 8080, 8081, 8082],
        [7072, 7073, 8083, 8085, 8086],
    ]


def test_removing_a_service_moves_no_others_port_or_gpu():
    fleet = FakeFleet({"h": workers({}, {})}, driver=driver([0, 0]))
    for gpu in fleet.snapshots["h"].driver.gpus:
        gpu.used_mib = 30000
    del fleet.hosts["h"]["fastchat_workers"][0]
    assert (fleet.changes("h").starts, fleet.changes("h").removals) == ({}, ["w0"])


@pytest.mark.parametrize(
    ("data", "snapshot", "device", "problem"),
    [
        ({}, {"driver": driver()}, "cuda", None),
        ({}, {"driver": driver(capability=(8, 9))}, "cuda", None),
        ({}, {}, "cuda", "driver.module"),
        ({"device": "auto"}, {"driver": driver()}, "cuda", None),
        ({"device": "auto"}, {"driver": driver(version="440.33.01")}, "cpu", None),
        ({"device": "cpu"}, {"driver": driver()}, "cpu", None),
        ({"fastchat_controller": {}}, {}, "cpu", None),
        ({"device": "cpu"}, {"glibc": "2.12"}, "cpu", "stack.packages"),
        ({"device": "cpu"}, {"machine": "Linux aarch64"}, "cpu", "stack.packages"),
        ({"device": "cpu", "service_manager": "systemd"}, {"systemd": False}, "cpu", "service.config"),
        ({"device": "cpu"}, {"root": False, "login": "ada"}, "cpu", "service.config"),
    ],
)
def test_device_and_fitness(data, snapshot, device, problem):
    plan = plan_of(data, **snapshot)
    assert (plan.stack.lock.name, plan.stack.build.accelerator) == ("cu130", device)
    assert plan.stack.build.ops == ["fused_adam" if device == "cuda" else "cpu_adam"]
    assert [found.check for found in plan.problems] == ([problem] if problem else [])


def test_a_broken_driver_does_not_move_a_serving_host_to_its_cpu():
    fleet = FakeFleet({"h": workers({}) | {"device": "auto"}}, driver=driver())
    fleet.snapshots["h"].driver = Driver(error="version mismatch")
    assert [problem.check for problem in fleet.plan()["h"].problems] == ["driver.module"]


def test_too_little_disk_is_found_before_the_install():
    fleet = FakeFleet({"h": {"device": "cpu"}})
    fleet.snapshots["h"] = bare(disks=[{"path": "/opt/gpufleet", "free": 9 * 10**9, "device": 1}])
    assert [problem.check for problem in refusals(fleet.changes("h"))] == ["host.disk"]


def test_running_workers_are_not_pointed_at_a_controller_that_will_not_be_there():
    def missing(chosen):
        return [problem.message for problem in missing_dependencies(fleet.changes("one"), fleet.plan(), chosen)]

    fleet = FakeFleet(three_hosts())
    fleet.hosts["ctl"]["fastchat_controller"] = {"port": 22000}
    assert missing(["ctl", "one"]) == []
    assert missing(["one"]) == ["w would restart, and not find fastchat-controller on ctl at http://192.0.2.1:22000"]
    fleet.snapshots["ctl"].listeners.append(Listener(address="0.0.0.0", port=22000, uid=0, env={}))
    assert len(missing(["ctl", "one"])) == 1


def test_a_service_with_a_proxy_keeps_a_silent_workers_exemption():
    hosts = three_hosts()
    hosts["ctl"]["fastchat_api"] = {"env": {"http_proxy": "http://127.0.0.1:9"}}
    assert fleet_of(hosts).with_addressed(["ctl"]) == ["ctl", "one", "two"]
    fleet = FakeFleet(hosts)
    del fleet.snapshots["one"]
    assert not fleet.changes("ctl").release_is_due


def test_restored_files_restart_the_services_that_loaded_them():
    fleet = FakeFleet(three_hosts())
    snapshot = fleet.snapshots["two"]
    snapshot.models[next(key for key in snapshot.models if key.endswith(".mar"))].replace = True
    assert list(fleet.changes("two").starts) == ["ts"]
    snapshot.stack.changes = [Change(package="torch", message="torch is missing")]
    assert list(fleet.changes("two").starts) == ["w", "ts"]


def test_a_missing_sample_is_found_before_the_deploy():
    models = {"m": {"handler": "image_classifier", "sample": {"file": "~nobody-at-all/cat.jpg"}}}
    fleet = FakeFleet({"h": {"device": "cpu", "torchserve": [{"name": "ts", "models": models}]}})
    assert ["cannot read the sample" in problem.message for problem in missing_inputs(fleet.changes("h"))] == [True]
