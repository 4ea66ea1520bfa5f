"""The reference page of checks: python -m gpufleet.report.reference > docs/check-reference.md"""

from collections.abc import Iterable, Iterator

from gpufleet.fleet.thresholds import Thresholds
from gpufleet.resources import BUNDLED
from gpufleet.validation.registry import PLAN, Check, load_checks


def _lines(checks: Iterable[Check]) -> Iterator[str]:
    yield "# Check reference\n"
    yield "<!-- Generated from checks/ and the thresholds. To renew it: python -m gpufleet.report.reference -->\n"
    yield "[Checks](checks.md) explains the statuses. A check is skipped where one that it rests on has failed.\n"
    yield "| Id | Holds when | Rests on |\n|---|---|---|"
    for check in sorted(checks, key=lambda check: check.id):
        text = " ".join(filter(None, [check.summary, check.details, "Only with `--deep`." * check.deep]))
        needs = ", ".join("the plan" if need == PLAN else f"`{need}`" for need in check.needs)
        yield f"| `{check.id}` | {text} | {needs} |"
    yield "\n## Thresholds\n"
    yield 'A host or a group overrides any of them: `"thresholds": {"pcie_lanes": 8}`. A GB is 10^9 bytes.\n'
    yield "| Key | Default | Meaning and source |\n|---|---|---|"
    for name, field in Thresholds.model_fields.items():
        yield f"| `{name}` | {'' if field.default is None else f'`{field.default}`'} | {field.description} |"


def reference() -> str:
    return "\n".join(_lines(load_checks(BUNDLED).values())) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
