"""Any input gives a result or a clear error. Logs, inventories and model headers have their own such tests."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.core.common import RESULT_MARK, HostError
from gpufleet.agent.probe.gpu_code import in_library
from gpufleet.agent.probe.kernel_log import xids_in
from gpufleet.settings import MAX_GPU_ID, Invalid, parse_gpus
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport.reply import parse_reply, parse_snapshot
from tests.fakes import bare

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["error", "fix", "gpus", "x"]), inner),
    max_leaves=5,
)


@given(st.text("0123456789,- GPU²") | JSON | st.lists(st.integers(-2, 300) | st.floats()))
def test_a_gpu_list(value):
    with suppress(Invalid):
        found = parse_gpus(value)
        assert found
        assert len(set(found)) == len(found)
        assert all(0 <= one <= MAX_GPU_ID for one in found)


@given(st.lists(st.integers(0, MAX_GPU_ID), min_size=1, unique=True))
def test_a_gpu_list_keeps_its_order_as_text_too(ids):
    assert parse_gpus(ids) == parse_gpus(", ".join(map(str, ids))) == ids


@given(st.text(), JSON, st.integers(0, 40))
def test_a_reply_among_noise_whole_or_cut(noise, result, kept):
    line = RESULT_MARK + json.dumps({"result": [result, RESULT_MARK]})
    assert parse_reply(f"{noise}\n{line}\nlogout") == [result, RESULT_MARK]
    for output in (noise, line[:kept], RESULT_MARK + json.dumps(result)):
        with suppress(HostError):
            assert parse_reply(output) == [result, RESULT_MARK]


@given(st.dictionaries(st.sampled_from(list(Snapshot.model_fields)), JSON, max_size=2), JSON)
def test_a_snapshot_with_odd_parts(parts, anything):
    for found in (bare().model_dump() | parts, anything):
        with suppress(HostError):
            assert parse_snapshot(found).layout.prefix.is_absolute()


def test_an_odd_part_costs_only_itself():
    snapshot = parse_snapshot(bare().model_dump() | {"listeners": [{"port": "x"}]})
    assert (list(snapshot.errors), len(snapshot.disks)) == (["listeners"], 2)


@given(
    st.lists(st.sampled_from(["NVRM: Xid (", "PCI:", "0000:3b:00", ")", ": ", "79", ",", "\n"]) | st.text(max_size=2))
)
def test_a_kernel_log(parts):
    line = "\nNVRM: Xid (PCI:0000:AF:00 GPU-I:05): 94, pid=1"
    assert {"pci": "0000:af:00", "number": 94, "time": None} in xids_in("".join(parts) + line)


@given(st.binary(max_size=80))
def test_a_library_with_gpu_code(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "library.so"
    path.write_bytes(bytes.fromhex("50ed55ba01001000") + content)
    found = in_library(path)
    assert found is None or found["binary"] or found["ptx"]
