import pytest

from tests.diagnosis.samples import found

FRAME = 'Traceback (most recent call last):\n  File "/src/app.py", line 9, in start\n'
RAISE = '    raise RuntimeError("No CUDA GPUs are available")'


@pytest.mark.parametrize("end", ["", "\n", "\r\n\r\n", "\n    ^^^^^^^^\n"])
def test_a_log_cut_at_a_raise_line_shows_its_exception(end):
    assert found(f"{FRAME}{RAISE}{end}".encode()) == [("gpu.count", 3)]


def test_the_class_alone_may_tell():
    assert found(f"{FRAME}[rank1]:     raise GatedRepoError(message) from error\n".encode()) == [("model.files", 3)]


@pytest.mark.parametrize("text", [f"{RAISE}\nKeyError: 'wren'", "    raise RuntimeError(", "    raise error", "\n"])
def test_other_source_lines_are_still_passed_over(text):
    assert found(f"{FRAME}{text}".encode()) == []


@pytest.mark.parametrize("text", [f"def start():\n{RAISE}", f"Received request: prompt: {FRAME + RAISE!r}, n=1"])
def test_a_raise_line_in_a_listing_or_a_prompt_is_no_exception(text):
    assert found(text.encode()) == []


@pytest.mark.parametrize(
    ("error", "check"),
    [("OSError: [Errno 28] No space left on device", "host.disk"), ("RuntimeError: CUDA out of memory.", "gpu.memory")],
)
@pytest.mark.parametrize(
    "ending",
    [
        "".join(f"wandb:   train/{name} 0.3\n" for name in [*["lm_loss"] * 6, "train_runtime"]),
        "Epoch 0:  12%|#  | 12/100 [00:10<01:00, loss=2.31]",
    ],
)
def test_what_is_written_out_after_a_crash_is_no_recovery(error, check, ending):
    assert found(f"{FRAME}{error}\n{ending}".encode()) == [(check, 3)]
