"""The GPUs under load."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gpufleet.agent.protocol.load import BurnIn, Run, Sensors
from gpufleet.plan.health import ask_provider, gpu_of, within_reach
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.validation import Finding, Host, Measurement, check, fail, ok, skip, unknown, warn
from gpufleet.validation.deep import rank_fault
from gpufleet.validation.findings import untested
from gpufleet.validation.gpus import examined_gpus, slowdowns_in
from gpufleet.validation.load.causes import COOLING, hottest
from gpufleet.validation.load.outcome import BANDWIDTH, BURN, MEMTEST, SPEED, TESTS, Comparison, Omission
from gpufleet.validation.load.wording import slow_finding, well_finding

NEEDS = ["stack.packages", "driver.version", "driver.fabric-manager", "gpu.arch"]
SIMULATED = "\nsimulated GPUs, so these are no rates of hardware"
SOFTWARE_HEAT = 0x20
# Our choice: a healthy link retries now and then, and ECC is there to correct.
HARMLESS = {"corrected ECC errors": 0, "PCIe replays": 10, "NVLink errors": 100}

Judge = Callable[[Host, BurnIn, list[Gpu]], Iterable[Finding]]


def _if_it_stays(host: Host) -> str:
    fix = "Read the kernel log. If it stays wrong after a reset, have the GPU replaced."
    return within_reach(host.snapshot, fix, ask_provider("check the GPU"))


def _of_loaded(host: Host, judge: Judge) -> Iterator[Finding]:
    """Judge the GPUs that were loaded, and say why each other was not."""
    gpus, load = examined_gpus(host), host.load.hosts.get(host.name)
    if not gpus:
        yield skip("the host uses no GPU")
    elif load is None or load.no_gpus:
        yield (load.no_gpus if load and load.no_gpus else Omission(reason="the host was silent")).finding(
            "not tested: "
        )
    else:
        loaded = [gpu for gpu in gpus if load.gpus and gpu.uuid in load.gpus["uuids"]]
        judged = list(judge(host, load.gpus, loaded)) if load.gpus else []
        but = "apart from that, " * any(one.status in ("fail", "warn") for one in judged)
        for one in judged:
            caveat = SIMULATED if load.is_simulated and one.measurements else ""
            yield replace(one, message=but * (one.status == "pass") + one.message + caveat)
        others = defaultdict(list)
        for gpu in (gpu for gpu in gpus if gpu not in loaded):
            on_cpu = Omission(reason=gpu.error or "the host's stack does not use GPUs", is_expected=not gpu.error)
            why = load.left_out.get(gpu.uuid, on_cpu)
            others[why.finding()].append(gpu)
        for found, some in others.items():
            yield (untested if found.is_gap else unknown)(f"{numbered(some)} not tested: {found.message}", found.fix)


def _why_missing(burn: BurnIn, gpu: Gpu) -> Finding:
    run = burn["alone"].get(gpu.uuid, {})
    error = run.get("error") or next(iter(run.get("errors", {}).values()), None)
    why = f"an earlier test ended with: {error}" if error else f"the burn-in stopped, since {burn['stopped']}"
    return unknown(f"GPU {gpu.index} not tested: {why}", "Run it again.")


def _faults(host: Host, burn: BurnIn, gpu: Gpu, run: Run, check_id: str, names: tuple[str, ...]) -> Iterator[Finding]:
    """Yield its crash or its wrong results. `names` are how the check's rates begin."""
    rates = {name: timed for name, timed in run.get("rates", {}).items() if name.startswith(names)}
    wrong = [f"{name}: {timed['fault']}" for name, timed in rates.items() if timed["fault"]]
    # A process that has hung or died does not tell in which test. It is one failure, of the first.
    first = next(one for one, test in TESTS.items() if test in burn["tests"])
    crash = run.get("errors", {}).get(TESTS[check_id]) or (run.get("error") if check_id in (first, BURN) else None)
    if crash or wrong:
        yield fail(f"GPU {gpu.index}: {'; '.join([*wrong, *filter(None, [crash])])}", _if_it_stays(host))
    elif not rates and not (check_id == MEMTEST and "memtest" in run):
        yield _why_missing(burn, gpu)


def _rates(host: Host, check_id: str, also: str) -> Iterator[Finding]:
    """One finding for each slow GPU. Of slow pairs, the GPU that most of them share is named first."""
    own = [one for one in host.load.comparisons[host.name] if one.check == check_id]
    slow = [one for one in own if one.worst]
    while slow:
        index = Counter(gpu.index for one in slow for gpu in one.gpus).most_common(1)[0][0]
        its: list[Comparison] = [one for one in slow if any(gpu.index == index for gpu in one.gpus)]
        slow = [one for one in slow if one not in its]
        shared = [gpu for gpu in its[0].gpus if all(gpu in one.gpus for one in its)]
        yield slow_finding(
            numbered(shared), its, "Reset the GPU, and run it again. If it stays slow, have it replaced."
        )
    if well := [one for one in own if not one.worst]:
        yield well_finding(well, also)


def _speed(host: Host, burn: BurnIn, gpus: list[Gpu]) -> Iterator[Finding]:
    lacking = defaultdict(list)
    for gpu in gpus:
        run = burn["alone"].get(gpu.uuid, {})
        yield from _faults(host, burn, gpu, run, SPEED, ("matmul",))
        for name, error in run.get("unsupported", {}).items():
            lacking[f"{name} not tested: {error}"].append(gpu)
    yield from (untested(f"{numbered(some)}: {text}") for text, some in lacking.items())
    yield from _rates(host, SPEED, "products are exact, and repeat bit for bit")


@check(SPEED, needs=NEEDS, reads=["driver"], load=True)
def gpus_are_fast(host: Host) -> Iterator[Finding]:
    """Each GPU multiplies matrices rightly in each dtype, and as fast as its peers."""
    return _of_loaded(host, _speed)


def _between_gpus(host: Host, burn: BurnIn, gpus: list[Gpu]) -> Iterator[Finding]:
    by_uuid, paired = {gpu.uuid: gpu for gpu in gpus}, burn["paired"]
    if len(paired) < 2 or not by_uuid.keys() >= set(paired):  # one that is lost since has its own finding
        return
    fix = within_reach(
        host.snapshot, "Turn off ACS and the IOMMU, and check the links.", ask_provider("check the links")
    )
    run, tried = burn["pairs"], burn["pairs"].get("pairs", [])
    faults = [
        f"from GPU {by_uuid[paired[one['source']]].index} to GPU {by_uuid[paired[one['target']]].index}, {one['fault']}"
        for one in tried
        if one["fault"]
    ]
    if error := run.get("error"):
        faults.append(f"the copies between GPUs ended with: {error}")
    if faults:
        yield fail("; ".join(faults[:3]) + f"; and {len(faults) - 3} more" * (len(faults) > 3), fix)
    for reduction in [] if faults else burn["reductions"]:
        ranks = [by_uuid[uuid] for uuid in reduction["uuids"]]
        if fault := reduction.get("error") or rank_fault(ranks, reduction["ranks"]):
            yield fail(f"an all-reduce of {numbered(ranks)} fails: {fault}", fix)
    if burn["stopped"] and not burn["reductions"]:
        yield unknown(
            f"not all pairs of GPUs were tested: the burn-in stopped, since {burn['stopped']}", "Run it again."
        )


def _bandwidth(host: Host, burn: BurnIn, gpus: list[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        yield from _faults(host, burn, gpu, burn["alone"].get(gpu.uuid, {}), BANDWIDTH, ("memory", "host", "device"))
    yield from _between_gpus(host, burn, gpus)
    yield from _rates(host, BANDWIDTH, "what was copied arrived intact")


@check(BANDWIDTH, needs=NEEDS, reads=["driver"], load=True)
def copies_are_fast(host: Host) -> Iterator[Finding]:
    """Copies arrive intact and as fast as their peers': within each GPU, to and from the host, and between each pair.

    So does an all-reduce within the host.
    """
    return _of_loaded(host, _bandwidth)


def _memtest(host: Host, burn: BurnIn, gpus: list[Gpu]) -> Iterator[Finding]:
    shares: dict[int, float] = {}
    for gpu in gpus:
        run = burn["alone"].get(gpu.uuid, {})
        yield from _faults(host, burn, gpu, run, MEMTEST, ())
        found = run.get("memtest")
        if found and found["fault"]:
            yield fail(f"GPU {gpu.index}: {found['fault']}", _if_it_stays(host))
        elif found:
            shares[gpu.index] = 100 * found["tested"] / found["total"]
    if shares:
        tested = [Measurement("tested", share, "%", {"gpu": str(index)}) for index, share in shares.items()]
        well = numbered([gpu for gpu in gpus if gpu.index in shares])
        yield ok(f"{well}: at least {min(shares.values()):.0f}% of the memory holds each pattern", measurements=tested)


@check(MEMTEST, needs=NEEDS, reads=["driver"], load=True)
def memory_holds_patterns(host: Host) -> Iterator[Finding]:
    """Nine tenths of each GPU's free memory hold eight patterns."""
    return _of_loaded(host, _memtest)


def _strain(host: Host, gpu: Gpu, sensors: Sensors) -> Iterator[Finding]:
    """Reaching the power limit is what a GPU does under load."""
    bits = sensors["slowdowns"].get("together", 0) | sensors["slowdowns"].get("alone", 0)
    if held := bits & (host.thresholds.throttle_bits | SOFTWARE_HEAT):
        reasons = slowdowns_in(held)
        heat = f", at up to {hottest(sensors)} °C" * bool(hottest(sensors))
        is_fault = held & host.thresholds.throttle_bits
        fix = "Check its cooling, its power cables and the power supply." if is_fault else COOLING
        yield (fail if is_fault else warn)(f"GPU {gpu.index} was held back under load by {reasons}{heat}", fix)
    for name, before in sensors["before"].items():
        if name not in sensors["after"]:
            yield unknown(f"GPU {gpu.index}: its {name} could not be read after the load", _if_it_stays(host))
        elif (rise := sensors["after"][name] - before) > HARMLESS.get(name, 0):
            finding = warn if name in HARMLESS else fail
            yield finding(f"GPU {gpu.index} had {rise} {name} during the burn-in", _if_it_stays(host))


def _burn(host: Host, burn: BurnIn, gpus: list[Gpu]) -> Iterator[Finding]:
    load = host.load.hosts[host.name]
    for gpu in gpus:
        yield from _faults(host, burn, gpu, burn["together"].get(gpu.uuid, {}), BURN, ("matmul_sustained",))
        if gpu.uuid in burn["sensors"]:
            yield from _strain(host, gpu, burn["sensors"][gpu.uuid])
        else:
            yield unknown(f"GPU {gpu.index}: the driver did not answer after the load", _if_it_stays(host))
    for xid in (xid for xid in host.snapshot.xids if not any(xid.is_same(old) for old in load.xids)):
        if (hit := gpu_of(xid, host.snapshot)) and hit in gpus:
            yield fail(f"GPU {hit.index} had an error during the burn-in: {xid}", _if_it_stays(host))
    celsius = max(filter(None, map(hottest, burn["sensors"].values())), default=None)
    also = f"products stayed right for {load.minutes:g} min" + f", at up to {celsius} °C" * bool(celsius)
    yield from _rates(host, BURN, also)


@check(BURN, needs=NEEDS, reads=["driver"], load=True)
def gpus_stay_right_under_load(host: Host) -> Iterator[Finding]:
    """With all GPUs under load, products stay right and as fast as their peers', with no slowdown or new error.

    A thermal slowdown by the driver, corrected ECC errors and retries on links are warnings.
    """
    return _of_loaded(host, _burn)
