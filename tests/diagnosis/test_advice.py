import re
from types import SimpleNamespace

import pytest

from gpufleet.diagnosis import diagnose_text
from gpufleet.diagnosis.advising import load_advice
from gpufleet.diagnosis.catalogue import load_catalogue
from gpufleet.diagnosis.filling import FIELD, FUNCTIONS
from gpufleet.rollout.readiness import diagnosed_failure
from gpufleet.validation.registry import load_checks
from tests.diagnosis.samples import OUT_OF_MEMORY
from tests.support import ROOT

ADVICE = load_advice()
SIGNATURES = load_catalogue().signatures


def first(text):
    return diagnose_text(text).causes[0]


@pytest.mark.parametrize("advice", ADVICE, ids=lambda advice: advice.name)
def test_an_advice_is_given_for_its_example(advice):
    assert first(advice.example).rule == advice.name


def test_every_expression_captures_what_its_advice_shows():
    def captured(sources):
        return set.intersection(*(set(re.compile(source).groupindex) for source in sources)) if sources else set()

    for advice in ADVICE:
        for name, function in FIELD.findall(advice.message + advice.fix):
            assert name in captured(advice.line) | captured(advice.near), advice.name
            assert not function or function in FUNCTIONS, advice.name


def test_names_are_unique_and_references_resolve():
    names = [one.name for one in [*ADVICE, *SIGNATURES]]
    assert len(names) == len(set(names))
    assert {name for advice in ADVICE for name in advice.of} <= {name for s in SIGNATURES for name in (s.name, s.check)}
    named = {check for one in [*ADVICE, *SIGNATURES] for check in (one.check, *one.also) if check}
    assert named <= set(load_checks(ROOT))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("heads-do-not-divide", "divides 28: 1, 2, 4, 7 or 14."),
        ("context-does-not-fit", "`--max-model-len 29104`"),
        ("driver-found", "for CUDA 11.4 or older"),
        ("image-needs-cuda", "570 or newer"),
        ("fabric-manager-version", "nvidia-fabricmanager 570.124.06 (or driver 570.86.15,"),
        ("fabric-manager-module", "`modprobe ib_umad`"),
        ("torch-lacks-named-arch", "CUDA 12.8 or newer"),
        ("kernel-image-after-warning", "an older CUDA"),
        ("response-too-large", "max_response_size=18000000"),
        ("system-library", "libnuma1"),
        ("launcher-ssh", "`ssh-copy-id node-2`"),
        ("named-port", "sport = :8000"),
    ],
)
def test_the_fix_uses_what_the_line_says(name, words):
    assert words in first(next(advice.example for advice in ADVICE if advice.name == name)).fix


@pytest.mark.parametrize(
    ("line", "port"),
    [
        ("ERROR worker.py:1406 -- OSError: [Errno 98] Address already in use", None),
        ("E0301 server.cpp:1406 listen on 0.0.0.0:8001: bind: address already in use", "8001"),
        ("[Errno 98] error while attempting to bind on address ('::', 8000, 0, 0): address already in use", "8000"),
    ],
)
def test_the_port_is_no_other_number_of_the_line(line, port):
    assert first(line).values.get("port") == port


@pytest.mark.parametrize(("arch", "words"), [(70, "an older CUDA"), (75, "CUDA 10.0 or newer")])
def test_only_what_cuda_has_dropped_needs_an_older_one(arch, words):
    assert words in first(f"nvcc fatal   : Unsupported gpu architecture 'compute_{arch}'").fix


def test_only_a_known_package_is_named_in_a_command():
    assert "pip install opencv-python-headless`" in first("ModuleNotFoundError: No module named 'cv2'").fix
    assert "pip install" not in first("ModuleNotFoundError: No module named 'wren_tools'").fix


def test_a_secret_reaches_no_advice():
    cause = first(f"OSError: [Errno 30] Read-only file system: '/run/hf_{'Zq7' * 9}/x'")
    assert "Zq7" not in repr(cause)


def test_a_line_that_only_locates_the_failure_says_so_and_shows_the_real_error():
    lines = [
        "2025-01-01T10:00:00,000 [INFO ] W-9000-wren_1.0-stdout MODEL_LOG - ZeroDivisionError: division by zero",
        "2025-01-01T10:00:00,100 [WARN ] W-9000-wren_1.0 Aggregator - Load model failed: wren, error: Worker died.",
    ]
    found = diagnose_text("\n".join(lines))
    assert (found.causes[0].known, "the cause is not known" in found.causes[0].fix) == (False, True)
    assert (found.last_error.line, found.last_error.quote) == (1, "ZeroDivisionError: division by zero")


def test_without_a_cause_the_last_error_is_not_its_echo():
    lines = [
        "(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:700] KeyError: 'wren'",
        "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    found = diagnose_text("\n".join(lines))
    assert (found.causes, found.last_error.quote) == ([], "KeyError: 'wren'")
    assert diagnose_text("\n".join([*lines, "INFO: Application startup complete."])).last_error is None


def test_a_killed_gateway_gets_no_advice_about_models():
    killed = "gpufleet-front.service: Main process exited, code=killed, status=9/KILL"
    (cause,) = diagnose_text(killed, "gateway").causes
    assert (cause.check, cause.rule) == ("service.running", "gateway-killed")
    assert "--only gateway," in diagnose_text("gpufleet: starting", "gateway").next_step


@pytest.mark.parametrize(("kind", "flag"), [("fastchat_worker", "--num-gpus"), ("llamacpp", "-ngl")])
def test_a_failed_start_gets_the_flags_of_its_services_kind(kind, flag):
    service = SimpleNamespace(name="chat", spec=SimpleNamespace(kind=kind))
    assert flag in diagnosed_failure("not ready", {"chat": OUT_OF_MEMORY}, [service]).fix
