import pytest

from gpufleet.snapshot.host import Listener
from gpufleet.snapshot.models import ModelState
from gpufleet.snapshot.stacks import Change, Environment, Proof
from tests.fakes import EXTENSIONS, WORKER, FakeFleet, driver, sized


@pytest.mark.parametrize(("free", "status"), [(10**8, "fail"), (3 * 10**9, "warn")])
def test_disk(fake, free, status):
    fake.snapshots["one"].disks[0].free = free
    fake.only_fault(status, "one", "host.disk")


def test_a_port_in_other_hands(fake):
    fake.stop("one", "w", state="restarting")
    squatter = Listener(address="0.0.0.0", port=21002, uid=0, pid=5, command=["nginx", "--password=x"], env={})
    fake.snapshots["one"].listeners.append(squatter)
    assert "which nginx (pid 5) holds" in fake.only_fault("fail", "one", "host.ports")


def test_the_same_port_on_another_address_is_no_clash(fake):
    fake.snapshots["one"].listeners.append(Listener(address="127.0.0.1", port=21002, uid=0, env={}))
    assert [finding.status for finding in fake.findings(["one"], "host.ports")] == ["pass"]


def test_an_open_web_ui_is_a_warning():
    fleet = FakeFleet({"h": {"fastchat_controller": {}, "fastchat_web": {"listen": "0.0.0.0"}}})
    assert "no login" in fleet.only_fault("warn", "h", "host.ports")


@pytest.mark.parametrize(
    ("no_proxy", "status"), [("", "fail"), ("localhost", "fail"), ("192.0.2.1", "warn"), ("192.0.2.0/24", "fail")]
)
def test_a_proxy(fake, no_proxy, status):
    seen = fake.snapshots["one"].services["w"]
    seen.env = seen.env | {"HTTP_PROXY": "ada:pw@proxy:3128", "no_proxy": no_proxy}
    (finding,) = fake.findings(["one"], "host.proxy")
    assert finding.status == status
    assert "HTTP_PROXY=***@proxy:3128" in finding.message


def test_a_changed_package_explains_the_crash_that_follows(fake):
    fake.snapshots["one"].stack.changes = [Change(package="torch", message="torch is 2.1")]
    fake.stop("one", "w", state="restarting", exits=["status=1"] * 3)
    assert "torch is 2.1" in fake.only_fault("fail", "one", "stack.packages")


def test_a_stack_of_another_lock(fake):
    fake.snapshots["one"].stack.lock_digest = "older"
    fake.only_fault("fail", "one", "stack.packages")


@pytest.mark.parametrize(("part", "check"), [("imports", "stack.packages"), ("ops", "extensions.abi")])
def test_a_deep_proof_that_fails(fake, part, check):
    fake.snapshots["one"].stack.proof = Proof(**{"imports": {}, "ops": {}} | {part: {"x": "undefined symbol"}})
    assert "undefined symbol" in fake.only_fault("fail", "one", check)


def test_ops_built_for_another_cpu(fake):
    fake.snapshots["one"].cpu_type = "newer"
    assert "cpu_type some, not newer" in fake.only_fault("fail", "one", "extensions.abi")


def unmanaged(torch="2.14.1", **extensions):
    packages = [
        {"name": "DeepSpeed", "version": "0.20.3", "requires": ["torch>=2", "absent; extra == 'dev'", "?"]},
        {"name": "torch", "version": torch, "requires": []},
        {"name": "unrelated", "version": "1", "requires": ["absent"]},
    ]
    environment = Environment(python="3.10.4", packages=packages, extensions=EXTENSIONS | extensions)
    return FakeFleet({"h": {"managed": False, "device": "cpu", "python": "/env/bin/python"}}, environment=environment)


def test_an_unmanaged_environment():
    assert [finding.status for finding in unmanaged().findings(only="stack,extensions.abi")] == ["pass", "pass"]
    assert "deepspeed needs torch>=2, which is 1.13" in unmanaged("1.13").only_fault("fail", "h", "stack.packages")
    assert "built for torch 2.1," in unmanaged(built_for_torch="2.1").only_fault("fail", "h", "extensions.abi")
    unmanaged(accelerator="cuda", built_for_cuda="12.1").only_fault("fail", "h", "extensions.abi")


def test_missing_weights_explain_the_crash_that_follows(fake):
    fake.snapshots["one"].models["org/model@main"] = ModelState(fault="a shard is missing", replace=True)
    fake.stop("one", "w", state="restarting", exits=["status=1"] * 3)
    assert "a shard is missing" in fake.only_fault("fail", "one", "model.files")


def test_ports_without_a_firewall_are_a_warning(fake):
    fake.hosts["one"]["peer_firewall"] = False
    fake.snapshots["one"].firewall = None
    assert "port 21002: no authentication" in fake.only_fault("warn", "one", "host.firewall")


def test_a_firewall_that_lacks_a_peer(fake):
    assert fake.snapshots["ctl"].firewall.peers == {"one": "192.0.2.2", "two": "192.0.2.3"}
    del fake.snapshots["ctl"].firewall.peers["two"]
    assert "other ports or peers" in fake.only_fault("fail", "ctl", "host.firewall")


def test_every_port_of_mii_is_behind_the_firewall():
    fleet = FakeFleet({"h": {"mii": [WORKER], "peer_firewall": ["10.1.2.3/24"]}}, driver=driver(), models=sized())
    assert fleet.said("host.firewall") == "pass: port 25555, 29500, 50050, 50051, 51080: open only to 10.1.2.0/24"
