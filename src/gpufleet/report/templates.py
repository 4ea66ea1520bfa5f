"""Rendering the HTML pages. What hosts and users wrote stays text in them."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gpufleet.agent.core.common import human_size
from gpufleet.fleet.ranges import host_ranges
from gpufleet.report.machines import described
from gpufleet.text import printable
from gpufleet.validation.load.outcome import figure


def _amount(value: float, unit: str) -> str:
    if unit == "bytes":
        return human_size(int(value))
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 1000 else f"{value:.4g} {unit}".strip()


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(host_ranges=host_ranges, described=described, amount=_amount, figure=figure)
    return environment.get_template(template).render(**values)
