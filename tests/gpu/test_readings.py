"""Our readings of the driver."""

import shutil

import pytest

from tests.gpu import record, smi
from tests.lab.gpus import build_driver
from tests.support import require

# nvidia-smi rounds up where we round down, and our used memory is a difference of three.
MIB_APART = 3
COMPUTE_MODES = {"default": "Default", "exclusive": "Exclusive_Process", "prohibited": "Prohibited"}


def in_smis_words(gpu):
    fabric = gpu.fabric
    return {
        **gpu.model_dump(include={"uuid", "name", "pci", "capability", "mig", "display", "persistent"}),
        **gpu.model_dump(include={"total_mib", "reserved_mib", "used_mib"}),
        **gpu.model_dump(include={"ecc_errors", "retirement_pending", "pcie_lanes"}),
        "compute_mode": COMPUTE_MODES.get(gpu.compute_mode),
        "remap": gpu.remap and (gpu.remap.pending, gpu.remap.failed),
        "slowdowns": gpu.throttle_bits and gpu.throttle_bits & sum(smi.SLOWDOWNS.values()),
        "nvlinks_up": sum(gpu.nvlinks),
        "fabric": fabric and fabric.state.title(),
        "fabric_succeeded": fabric and (not fabric.error if fabric.state == "completed" else None),
        "needs_recovery": gpu.recovery and gpu.recovery != "none",
    }


def agrees(name, ours, before, after):
    """Some values change from one moment to the next."""
    if name.endswith("_mib") and None not in (before, after):
        return min(before, after) - MIB_APART <= ours <= max(before, after) + MIB_APART
    return ours in (before, after)


@pytest.mark.seconds(60)
def test_our_readings_are_those_of_nvidia_smi(machine, note):
    require(shutil.which("nvidia-smi"), "nvidia-smi")
    before, driver, after = smi.read(), machine.snapshot().driver, smi.read()
    assert (driver.error, driver.version, len(driver.gpus)) == (None, before["version"], len(before["gpus"]))
    differences, unchecked = [], set()
    for gpu, first, second in zip(driver.gpus, before["gpus"], after["gpus"], strict=True):
        note(f"GPU {gpu.index}", f"{gpu.name or gpu.error}, {gpu.total_mib} MiB, driver {driver.version}")
        for name, ours in in_smis_words(gpu).items():
            if first[name] is None:
                unchecked |= {name} if ours else set()
            elif not agrees(name, ours, first[name], second[name]):
                differences.append(f"GPU {gpu.index}: {name} is {ours}, and nvidia-smi says {first[name]}")
        for name, reason in gpu.unread.items():
            note(f"GPU {gpu.index}", f"{name} could not be read: {reason}")
    if unchecked:
        note("read by us, and not by nvidia-smi", ", ".join(sorted(unchecked)))
    assert not differences, "\n".join(differences)


@pytest.mark.seconds(50)
def test_the_simulator_gives_back_what_is_written_of_this_machine(machine, monkeypatch):
    real, path = machine.snapshot(), machine.output / "machine.txt"
    assert real.driver.working_gpus, real.driver
    path.write_text(record.text_of(real, smi.cuda_version()))
    assert not [gpu.uuid for gpu in real.driver.working_gpus if gpu.uuid in path.read_text()]
    build_driver(machine.folder)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine.folder), prepend=":")
    monkeypatch.setenv("SIMNVML_FILE", str(path))
    simulated = machine.snapshot().driver
    assert simulated.version == real.driver.version
    assert list(map(record.kept, simulated.gpus)) == list(map(record.kept, real.driver.working_gpus))
