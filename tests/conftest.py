import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support", "tests.fakes", "tests.lab.fleet", "tests.lab.operator")

# Test servers are on loopback or in the lab, where no proxy of the user's could reach them.
for name in ("no_proxy", "NO_PROXY"):
    os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
# Tests start gpufleet hundreds of times, and each start would compile it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# They need a real GPU, and run only when named, as `./run test --gpu` does.
collect_ignore = ["gpu"]

# The longest work, which starts first so that all processes end together. Each line goes to one process. One that
# runs any file of the first two lines deploys a main fleet, which takes minutes.
LONGEST = (
    ("lab/test_changes", "lab/test_faults", "lab/test_serving"),
    tuple(f"lab/test_{name}" for name in ("canary", "distributed", "embeddings", "live", "own_code", "secrets")),
    ("test_demo",),
    ("lab/test_vllm", "lab/test_vllm_stacks", "lab/test_spans"),
    ("lab/test_rollouts",),
    # These mostly sleep. Left to the end, they would keep the cores idle.
    ("checks/test_hardware", "services/test_span_member"),
)
LINES = {Path(__file__).parent / f"{name}.py": line for line, names in enumerate(LONGEST) for name in names}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Slow tests are left out, so that CI has no skips."""

    def rank(item):
        return [LINES.get(item.path, len(LONGEST)), *(not item.get_closest_marker(mark) for mark in ("stack", "lab"))]

    slow = [item for item in items if item.get_closest_marker("slow") and not config.getoption("--slow")]
    config.hook.pytest_deselected(items=slow)
    items[:] = sorted((item for item in items if item not in slow), key=rank)
    for item in items:  # a file's tests share their hosts
        item.add_marker(pytest.mark.xdist_group(str(LINES.get(item.path, item.path.stem))))
