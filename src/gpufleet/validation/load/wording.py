"""Findings about rates."""

from collections import defaultdict
from collections.abc import Sequence

from gpufleet.validation.findings import Finding, fail, ok, warn
from gpufleet.validation.load.outcome import VERDICTS, Comparison, figure

NO_CAUSE = "no cause shows in what was read"
NOTHING_TO_COMPARE = "nothing to compare with"


def slow_finding(subject: str, slow: Sequence[Comparison], fix: str) -> Finding:
    """Word the worst of them. `fix` is for where no cause is known."""

    def badness(one: Comparison) -> tuple[int, float]:
        assert one.worst
        return VERDICTS.index(one.verdict), one.rate.value / one.worst.value

    worst, *others = sorted(slow, key=badness)
    way = f" (GPU {worst.indexes})" * (len(worst.gpus) > 1)
    more = f"; also slow: {', '.join(dict.fromkeys(one.rate.name for one in others))}" * bool(others)
    causes = list(dict.fromkeys(cause for one in [worst, *others] for cause in one.causes))[:3]
    why = f"likely cause: {'; '.join(one.message for one in causes)}" if causes else NO_CAUSE
    return (fail if worst.verdict == "fail" else warn)(
        f"{subject} is slow: {worst.shortfall}{way}{more}\n{why}",
        " ".join(dict.fromkeys(one.fix for one in causes)) or fix,
        measurements=[one.measurement for one in slow],
    )


def well_finding(well: Sequence[Comparison], also: str) -> Finding:
    by_name = defaultdict(list)
    for one in well:
        by_name[one.rate.name, one.unit].append(one.rate.value)
    spans = [
        f"{name} {' to '.join(dict.fromkeys(map(figure, (min(values), max(values)))))} {unit}"
        for (name, unit), values in by_name.items()
    ]
    alone = list(dict.fromkeys(one.rate.name for one in well if not one.references))
    unjudged = NOTHING_TO_COMPARE + f" for {', '.join(alone)}" * any(one.references for one in well)
    lines = [also, ", ".join(spans), *[unjudged] * bool(alone)]
    return ok("\n".join(lines), measurements=[one.measurement for one in well])
