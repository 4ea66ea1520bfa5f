"""Deploys for test_switching.py. Prints what happened in each."""

import gpufleet.transport.gevent_patch  # noqa: F401

# isort: split
import json
from contextlib import suppress

import gevent
from pyinfra.api import Config, Inventory, State
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operations import run_ops
from pyinfra.context import ctx_host, ctx_state
from pyinfra.operations import python

from gpufleet.agent.core.common import HostError
from gpufleet.operations import deploy_context, operation, switch_release, wait_for_services
from gpufleet.rollout import deploy
from gpufleet.transport import leases
from tests.fakes import FakeFleet, fleet_of

LAST = ("a", "b", "ctl")
# The hosts whose API an operation of the deploy has stopped.
STOPPED = set()


def entries(order, changed):
    found = {name: {"device": "cpu", "fastchat_api": {"env": {"NEW": str(name in changed)}}} for name in order}
    found["ctl"]["fastchat_controller"] = {}
    return found


def play(body, order=("ctl", "a", "b"), unchanged=(), errors=None, data=None, seconds=0, **mode):
    seen = {"switched": [], "examined": [], "environments": {}, "status": 0}
    STOPPED.clear()
    wanted = entries(order, set(order) - set(unchanged))
    old, new = FakeFleet(entries(order, ())), FakeFleet(wanted)

    class Remote:
        def __init__(self, host, **arguments):
            self.name, self.local, self.env = host.name, False, arguments.get("_env")

        def log(self, message):
            pass

        def call(self, function, deadline):
            return lambda *_: {"only": {"error": None}}

        def run(self, function, deadline):
            return self.switch if function.__name__ == "switch" else lambda *_, **__: None

        def switch(self, *_):
            seen["switched"].append(self.name)
            seen["environments"][self.name] = self.env
            gevent.sleep(seconds)
            if self.name in (errors or {}):
                raise errors[self.name]

    def collect(fleet, remotes, names, chosen):
        seen["examined"].append(list(names))
        for name in STOPPED:
            old.stop(name, "fastchat-api")
        return {name: (new if name in seen["switched"] else old).snapshots[name] for name in names}, {}

    deploy_context.Remote = operation.Remote = Remote
    deploy_context.fleet_of, deploy.collect_settled = lambda state: fleet_of(wanted), collect
    state, outcomes = State(Inventory(([(name, dict(data or {})) for name in order], {})), Config()), {}
    for host in state.inventory:
        state.activate_host(host)
    # pyinfra would take them in the order of a set.
    state.inventory.get_active_hosts = lambda: [host for host in state.inventory if host in state.active_hosts]
    try:
        for host in state.inventory:
            with ctx_state.use(state), ctx_host.use(host):
                outcomes[host.name] = body(host)
        with suppress(PyinfraError, KeyError):
            run_ops(state, **mode)
    except SystemExit as refusal:
        seen["status"] = refusal.code
    seen["changed"] = [name for name, one in outcomes.items() if one.is_complete() and one.did_change()]
    return seen | {"failed": sorted(host.name for host in state.failed_hosts)}


def plain(host, **arguments):
    outcome = switch_release(**arguments)
    wait_for_services()
    return outcome


def two_stages(host):
    plain(host, _if=lambda: host.name != "a")
    return plain(host, _if=lambda: host.name == "a")


def twice(host):
    switch_release()
    return switch_release()


def after(function, on=LAST, **arguments):
    def body(host):
        python.call(function=lambda: function(host), _if=lambda: host.name in on)
        return switch_release(**arguments)

    return body


def undone_afterwards(host):
    outcome = after(lambda host: None, on=[])(host)
    python.call(function=lambda: STOPPED.add(host.name))
    return outcome


def main():
    leases.hold = deploy.learn_sizes = lambda *_: None
    deploy.collect_replicas = lambda *_: {}
    broken, serial = {"a": HostError("broken")}, {"order": LAST, "serial": True}
    return {
        "plain": play(plain),
        "a timeout in the inventory": play(plain, data={"_timeout": 1}, seconds=0.4),
        "two stages": play(two_stages),
        "twice": play(twice),
        "within another operation": play(lambda host: python.call(function=lambda: switch_release(), _serial=True)),
        "serial, and the controller last": play(plain, **serial),
        "serial, and the controller last and unchanged": play(after(lambda host: None), unchanged=["ctl"], **serial),
        "serial, and the controller last and not chosen": play(
            lambda host: after(lambda host: None, _if=lambda: host.name != "ctl")(host), **serial
        ),
        "serial, and a switch that was put off fails": play(after(lambda host: None), errors=broken, **serial),
        "serial, and a switch that was put off fails, ignoring errors": play(
            after(lambda host: None, _ignore_errors=True), errors=broken, **serial
        ),
        "no wait, and the controller fails earlier": play(
            after(lambda host: host.name == "ctl" and (gevent.sleep(0.2), 1 / 0)), no_wait=True
        ),
        "serial, and an operation after the switch undoes it": play(undone_afterwards, unchanged=["ctl"], serial=True),
        "a crash": play(plain, errors={"a": KeyError("surprise")}),
        "another operation changes a and b": play(after(lambda host: None, on=["a", "b"])),
        "retries and an environment": play(lambda host: plain(host, _retries=1, _env={"WHO": host.name})),
        "a password": play(lambda host: plain(host, _sudo=True, _sudo_password=host.name)),
    }


print(json.dumps(main()))
