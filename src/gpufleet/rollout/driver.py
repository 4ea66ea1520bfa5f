"""Giving a host its driver: the install, the reboot, and seeing that it works."""

import time
from contextlib import suppress

from gpufleet.agent.actions.driver import install, system
from gpufleet.agent.actions.driver.packages import INSTALL_SECONDS
from gpufleet.agent.core import processes, systemd
from gpufleet.agent.core.common import PROGRESS_SECONDS, HostError
from gpufleet.agent.protocol.driver import DriverRequest
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.driver import DriverPlan, plan_driver
from gpufleet.plan.no_gpu import no_gpu
from gpufleet.plan.stack import least_driver
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.system import System
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote
from gpufleet.transport.snapshots import snapshot_of

# A large GPU server spends many minutes in its firmware.
REBOOT_SECONDS = 1800
SETTLE_SECONDS = 180


class RebootNeeded(HostError):
    pass


class Driver:
    """Making it raises HostError if the host may not be changed."""

    def __init__(self, fleet: Fleet, remote: Remote, snapshot: Snapshot) -> None:
        self.fleet, self.remote, self.snapshot = fleet, remote, snapshot
        self.host = fleet.hosts[remote.name]
        self.plan = self._allowed_plan()

    def _plan(self) -> DriverPlan:
        found = System.model_validate(self.remote.call(system.examine, PATIENT_SECONDS)())
        return plan_driver(self.host, self.fleet.locks, self.snapshot, found)

    def _allowed_plan(self) -> DriverPlan:
        plan = self._plan()
        if plan.problems:
            message = "; ".join(problem.message for problem in plan.problems)
            raise HostError(f"{plan.summary}, but {message}", " ".join(dict.fromkeys(one.fix for one in plan.problems)))
        return plan

    def _look_again(self) -> None:
        self.snapshot = snapshot_of(self.fleet, self.remote, PATIENT_SECONDS)

    def provide(self, may_reboot: bool) -> None:
        layout = self.snapshot.layout
        leases.hold(self.remote, self.snapshot)
        # Before each step, since a job may have begun in the meantime.
        self._look_again()
        plan = self._allowed_plan()
        if plan.wanted and plan.action in ("install", "fabric manager"):
            wanted: DriverRequest = {**plan.wanted, "env": self.fleet.download_env(self.host)}
        if plan.action == "install":
            self.remote.run(install.driver, 2 * INSTALL_SECONDS)(layout=layout, wanted=wanted)
            self._look_again()
            plan = self._allowed_plan()
        if plan.action == "fabric manager":
            version, manager = self.snapshot.driver.version, self.snapshot.nvidia.fabric_manager
            assert version
            present = bool(manager and manager.version == version)
            self.remote.run(install.fabric_manager, INSTALL_SECONDS)(
                layout=layout, wanted=wanted, version=version, present=present
            )
        elif plan.action == "reboot" and (self.remote.local or not may_reboot):
            allow = "" if self.remote.local else " Or allow it: `--data driver_reboot=true`, or onboard's --reboot."
            raise RebootNeeded(plan.summary, f"Reboot it, and run this again.{allow}")
        elif plan.action == "reboot":
            self._reboot()
        elif plan.action == "fix source":
            self.remote.run(install.fix_source, PATIENT_SECONDS)(layout=layout)
        self._verify()

    def _reboot(self) -> None:
        self.remote.run(install.reboot, PATIENT_SECONDS)(layout=self.snapshot.layout)
        began = reported = time.monotonic()
        while time.monotonic() - began < REBOOT_SECONDS:
            time.sleep(3)
            self.remote.hang_up()
            with suppress(HostError):
                if self.remote.call(processes.boot_id, PROGRESS_SECONDS)() != self.snapshot.boot:
                    leases.hold(self.remote, self.snapshot, again=True)
                    self.remote.call(systemd.await_boot, SETTLE_SECONDS + PATIENT_SECONDS)(seconds=SETTLE_SECONDS)
                    return
            if time.monotonic() - reported > PROGRESS_SECONDS:
                reported = time.monotonic()
                self.remote.log(f"waiting for the host to come back ({reported - began:.0f} s)")
        raise HostError(
            f"the host is not back {REBOOT_SECONDS} s after its reboot", "Look at its console, then run this again."
        )

    def _verify(self) -> None:
        self._look_again()
        plan = self._plan()
        if not self.snapshot.driver.gpus and (plan.needs_change or plan.problems):
            cause = no_gpu(self.snapshot, str(least_driver(self.fleet.locks, self.host, self.snapshot)))
            raise HostError(f"the driver still does not work: {cause.message}", cause.fix)
        if plan.action not in ("nothing", "fix source"):
            fix = f"Read its logs: invoke diagnose --host {self.host.name}"
            raise HostError(f"the driver still does not work: {plan.summary}", fix)
        self.remote.log(plan.summary)
