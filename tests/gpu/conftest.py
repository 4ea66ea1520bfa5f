"""The tests that need a real GPU: `./run test --gpu`. tests/test_gpu_suite.py runs them without one.

A new one needs a `seconds` mark, and rests on no other test. It starts torch, and calls NVML, only in child
processes, since those can be killed at a deadline.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpufleet.agent.core import processes
from tests.gpu.machine import Machine

# The rest of the eight minutes is for ./run to make its environment.
SUITE_SECONDS = 430
# What is kept back for each test that is still to come.
LEAST_SECONDS = 15
# Of a machine on which other tests run meanwhile.
CPU_SLOWNESS = 3
BEGUN = time.monotonic()
MACHINE = pytest.StashKey[Machine]()


def pytest_addoption(parser):
    parser.addoption("--python", default="python3", help="a Python with a CUDA build of torch")
    parser.addoption("--output", default="gpu-results", help="the folder of the results")
    parser.addoption("--on-cpus", action="store_true", help="a small model and long deadlines, for CI's CPU devices")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    output = Path(config.getoption("--output"))
    output.mkdir(parents=True, exist_ok=True)
    # An earlier run's must not pass for this one's.
    for name in ("machine.txt", "validate.json", "burn-in.json", "results.xml"):
        (output / name).unlink(missing_ok=True)
    machine = config.stash[MACHINE] = Machine(config.getoption("--python"), output)
    config.add_cleanup(machine.close)
    if reason := machine.why_no_gpu():
        fix = "Run it on a machine with an NVIDIA GPU. Without --gpu, the tests need none."
        print(f"gpufleet: there is no GPU to test: {reason}\n  fix: {fix}", file=sys.stderr)
        return 1
    return None


def pytest_collection_modifyitems(items):
    """The short ones come first, and the longest may have all that is left."""
    for item in (item for item in items if not item.get_closest_marker("seconds")):
        raise pytest.UsageError(f"{item.nodeid} has no deadline: mark it with pytest.mark.seconds(N)")
    items.sort(key=lambda item: item.get_closest_marker("seconds").args[0])


def _kill_descendants():
    for pid in [pid for pid in processes.pids() if os.getpid() in processes.lineage(pid)[1:]]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The fixtures here do no work, so this deadline covers all of it."""
    later = len(item.session.items) - item.session.items.index(item) - 1
    slowness = CPU_SLOWNESS if item.config.getoption("--on-cpus") else 1
    left = BEGUN + slowness * SUITE_SECONDS - time.monotonic() - later * LEAST_SECONDS
    seconds = max(1, min(slowness * item.get_closest_marker("seconds").args[0], left))

    def give_up(*_):
        _kill_descendants()
        pytest.fail(f"not finished after {seconds:.0f} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 3)  # again, for a process in the driver may outlast its kill
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _kill_descendants()


def pytest_terminal_summary(terminalreporter, config):
    reports = [report for kind in ("passed", "failed", "skipped") for report in terminalreporter.stats.get(kind, [])]
    terminalreporter.section("seen on this machine")
    for report in sorted(reports, key=lambda report: report.start):
        for name, value in report.user_properties:
            terminalreporter.line(f"{name}: {value}")
    terminalreporter.line(f"The results are in {config.stash[MACHINE].output}")


@pytest.fixture
def machine(pytestconfig):
    return pytestconfig.stash[MACHINE]


@pytest.fixture
def note(request):
    """Adds a line to the summary, and to results.xml."""
    return lambda name, value: request.node.user_properties.append((name, value))
