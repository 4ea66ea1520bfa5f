"""A machine in the simulated driver's format, with nothing that tells whose it is."""

from datetime import date

# The values of nvml.h.
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}
RECOVERY_ACTIONS = {"none": 0, "reset": 1, "reboot": 2, "drain": 3}
FABRIC_STATES = {"not started": 1, "in progress": 2, "completed": 3}
FABRIC_HEALTH = {None: 0, "healthy": 1, "unhealthy": 2, "limited": 3}
UNKNOWN_ERROR = 999
# Verdicts depend on these names. Any other could name a user or a project.
KNOWN_PROGRAMS = ("Xorg", "Xwayland", "gnome-shell", "kwin", "nvidia-cuda-mps")
FIRST_PID = 4100000


def _fabric(fabric):
    status = UNKNOWN_ERROR if fabric.error else 0
    return f"{FABRIC_STATES[fabric.state]} {status} {FABRIC_HEALTH[fabric.health]}"


def _processes(gpu):
    for pid, process in enumerate((gpu.processes or [])[:30], FIRST_PID + 100 * gpu.index):
        name = next((name for name in KNOWN_PROGRAMS if process.name.startswith(name)), "program")
        yield f"{'mixed' if process.draws else 'process'} {pid} {-1 if process.mib is None else process.mib} {name}"


def _gpu(gpu):
    values = {
        "uuid": f"GPU-00000000-0000-4000-8000-{gpu.index:012}",
        "pci": gpu.pci or None,
        "compute_cap": "{}.{}".format(*gpu.capability),
        "total_mib": gpu.total_mib,
        "reserved_mib": gpu.reserved_mib,
        "used_mib": gpu.used_mib,
        "mig": gpu.mig or None,
        "persistence": gpu.persistent,
        "display": gpu.display or None,
        "compute_mode": COMPUTE_MODES.get(gpu.compute_mode),
        "recovery": RECOVERY_ACTIONS.get(gpu.recovery),
        "fabric": gpu.fabric and _fabric(gpu.fabric),
        "throttle": None if gpu.throttle_bits is None else hex(gpu.throttle_bits),
        "ecc_uncorrected": gpu.ecc_errors,
        "remap": gpu.remap and f"{gpu.remap.pending:d} {gpu.remap.failed:d}",
        "retirement": gpu.retirement_pending,
        "lanes": gpu.pcie_lanes and "{} of {}".format(*gpu.pcie_lanes),
        "replays": gpu.pcie_replays,
        "power_limit": gpu.power_limits and "{} of {}".format(*gpu.power_limits),
        "vbios": gpu.vbios,
        "nvlinks": f"{sum(gpu.nvlinks)} of {len(gpu.nvlinks)}" if gpu.nvlinks else None,
        "nvswitch": gpu.on_nvswitch or None,
    }
    yield f"\ngpu {gpu.name}"
    for key, value in values.items():
        if value is not None:
            yield f"  {key} {int(value) if isinstance(value, bool) else value}"
    yield from (f"  {line}" for line in _processes(gpu))
    yield from (f"  # {name} could not be read: {reason}" for name, reason in gpu.unread.items())


def text_of(snapshot, cuda=None):
    """`cuda` is the driver's version of it, such as "13.0"."""
    driver, nvidia = snapshot.driver, snapshot.nvidia
    lines = [f"# Source: read from a real machine by `./run test --gpu` on {date.today()}. UUIDs and pids are made up."]
    lines += [f"# GPU {gpu.index} is left out: {gpu.error}" for gpu in driver.gpus if gpu.error]
    lines.append(f"driver {driver.version}")
    if cuda:
        major, minor = map(int, cuda.split(".")[:2])
        lines.append(f"cuda {1000 * major + 10 * minor}")
    lines += ["host container"] * nvidia.in_container
    lines += {"pci": ["host nvswitch"], "infiniband": ["host nvswitch-infiniband"], None: []}[nvidia.switches]
    return "\n".join([*lines, *(line for gpu in driver.working_gpus for line in _gpu(gpu)), ""])


def kept(gpu):
    """What a round trip through the simulator must keep of a GPU."""
    found = gpu.model_dump(exclude={"index", "uuid", "unread"})
    found["nvlinks"].sort()
    found["fabric"] = gpu.fabric and _fabric(gpu.fabric)
    found["compute_mode"] = gpu.compute_mode or "default"
    found["processes"] = [(process.mib, process.draws) for process in (gpu.processes or [])[:30]]
    return found
