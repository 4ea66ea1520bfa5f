"""The reference page of checks: python -m gpufleet.report.reference > docs/check-reference.md"""

from collections.abc import Iterable, Iterator

from gpufleet.fleet.thresholds import Thresholds
from gpufleet.resources import BUNDLED
from gpufleet.services import KINDS
from gpufleet.services.openai import OpenAIEngine
from gpufleet.validation.registry import PLAN, Check, load_checks

ENGINES = "`KIND.generate` for each [engine](inventory.md#engines), as `vllm.generate` and `llamacpp.generate`"


def _lines(checks: Iterable[Check]) -> Iterator[str]:
    yield "# Check reference\n"
    yield "<!-- Generated from checks/ and the thresholds. To renew it: python -m gpufleet.report.reference -->\n"
    yield "[Checks](checks.md) explains the statuses. A check is skipped where one that it rests on has failed.\n"
    yield "| Id | Holds when | Rests on |\n|---|---|---|"
    # One row stands for all engines, so that a new one changes nothing here.
    engines = {f"{kind.kind}.generate" for kind in KINDS if issubclass(kind, OpenAIEngine)}
    for name, check in sorted({ENGINES if one.id in engines else f"`{one.id}`": one for one in checks}.items()):
        when = "Only in a [burn-in](burn-in.md)." * check.load or "Only with `--deep`." * check.deep
        text = " ".join(filter(None, [check.summary, check.details, when]))
        needs = ", ".join("the plan" if need == PLAN else f"`{need}`" for need in check.needs)
        yield f"| {name} | {text} | {needs} |"
    yield "\n## Thresholds\n"
    yield 'A host or a group overrides any of them: `"thresholds": {"pcie_lanes": 8}`. A GB is 10^9 bytes.\n'
    yield "| Key | Default | Meaning and source |\n|---|---|---|"
    for name, field in Thresholds.model_fields.items():
        yield f"| `{name}` | {'' if field.default is None else f'`{field.default}`'} | {field.description} |"


def reference() -> str:
    return "\n".join(_lines(load_checks(BUNDLED).values())) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
