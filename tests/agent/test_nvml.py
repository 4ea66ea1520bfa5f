"""The agent's binding of NVML against NVIDIA's own."""

import ctypes
import re
from pathlib import Path

import pynvml
import pytest

from gpufleet.agent.probe import gpus, machine, nvml, sensors, survey

LAYOUTS = {
    nvml.PciInfo: pynvml.nvmlPciInfo_t,
    nvml.Memory: pynvml.c_nvmlMemory_t,
    nvml.MemoryV2: pynvml.c_nvmlMemory_v2_t,
    nvml.Utilization: pynvml.c_nvmlUtilization_t,
    nvml.FabricInfo: pynvml.c_nvmlGpuFabricInfo_t,
    nvml.FabricInfoV2: pynvml.c_nvmlGpuFabricInfo_v2_t,
    nvml.FabricInfoV3: pynvml.c_nvmlGpuFabricInfo_v3_t,
    nvml.FieldValue: pynvml.c_nvmlFieldValue_t,
}


def layout(struct):
    fields = {name: getattr(struct, name) for name, _ in struct._fields_}
    return ctypes.sizeof(struct), {name: (field.offset, field.size) for name, field in fields.items()}


def test_every_struct_is_laid_out_as_nvidias():
    ours = [one for one in ctypes.Structure.__subclasses__() if one.__module__ == nvml.__name__]
    assert {one: layout(one) for one in ours} == {one: layout(theirs) for one, theirs in LAYOUTS.items()}


def test_every_number_is_nvidias():
    ours = {name: value for name, value in vars(nvml).items() if name.isupper() and isinstance(value, int)}
    assert ours.pop("HW_SLOWDOWN") == pynvml.nvmlClocksThrottleReasonHwSlowdown
    assert ours == {name: getattr(pynvml, f"NVML_{name}") for name in ours}


def test_every_function_is_one_of_nvidias():
    """A misspelt one would read as a query that the driver lacks, which is no fault."""

    def named_in(module):
        return set(re.findall(r'"(nvml(?:Init|System|Device|Error)\w+)"', Path(module.__file__).read_text()))

    ours = set().union(*map(named_in, (gpus, machine, nvml, sensors, survey)))
    assert "nvmlDeviceGetTotalEccErrors" in ours
    assert ours - named_in(pynvml) == set()


def test_a_function_that_an_older_library_lacks(monkeypatch):
    monkeypatch.setattr(nvml, "library", lambda: ctypes.CDLL(None))
    with pytest.raises(nvml.NvmlError) as caught:
        nvml.number("nvmlDeviceGetCount_v2")
    assert caught.value.code in gpus.UNSUPPORTED
