"""Mistakes in trials and checks are found without a host."""

import re
import sys

import pytest
from pydantic import ValidationError

from gpufleet.agent.core import common
from gpufleet.agent.trials import action_for
from tests.support import ROOT, run

# Each line that ends in a comment must get an error of that code, and no other line any.
PLANTED = """\
from collections.abc import Iterator

from gpufleet.agent.trials import mii, web
from gpufleet.services.base import ANSWERS, PlannedService, trial
from gpufleet.services.language import GENERATION
from gpufleet.services.mii import Mii
from gpufleet.validation import Finding, Host, check, ok

trial(mii.generate, "h", GENERATION)(url="u", prompt="p", timeout=5)
trial(mii.generat, "h")  # attr-defined
trial(mii.generate, "h")(url="u", promt="p", timeout=5)  # call-arg
trial(mii.generate, "h")(url="u", prompt=["p"], timeout=5)  # arg-type
trial(web.answers, "h", GENERATION)  # misc

@check("a", services=Mii)
def reads(host: Host, service: PlannedService[Mii]) -> Iterator[Finding]:
    host.result_or_none(service, ANSWERS)
    host.result_or_none(service, "answer")  # arg-type
    yield ok(service.spec.sample.prompt + host.result(service, GENERATION)["text"])
    yield ok(host.result(service, GENERATION)["txt"])  # typeddict-item

@check("b")  # arg-type
def further_parameter(host: Host, more: int) -> Iterator[Finding]:
    yield ok("")
"""


def test_mypy_finds_planted_mistakes(tmp_path):
    """It shares the cache of the project's own run of mypy, without which it takes a minute."""
    (tmp_path / "planted.py").write_text(PLANTED)
    output = run(sys.executable, "-m", "mypy", tmp_path / "planted.py", cwd=ROOT, status=1, timeout=600).text
    found = {(int(line), code) for line, code in re.findall(r"planted\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.M)}
    lines = enumerate(PLANTED.splitlines(), 1)
    assert found == {(number, line.partition("# ")[2]) for number, line in lines if "# " in line}, output


def test_a_function_that_is_no_trial_has_no_action():
    with pytest.raises(TypeError, match="neither in agent/trials"):
        action_for(common.run)


def test_a_fake_result_must_be_of_the_trials_type(fake):
    fake.results["one", "w", "generate"] = {"txt": "17"}
    with pytest.raises(ValidationError, match="txt"):
        fake.findings()
