"""The geometry of the plots of a burn-in. acceptance.html.j2 draws it as SVG."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from gpufleet.agent.protocol.load import Sample
from gpufleet.validation.gpus import SLOWDOWNS

WIDTH, HEIGHT = 640, 110
Quantity = Literal["celsius", "watts", "mhz"]
TITLES: dict[Quantity, str] = {"celsius": "Temperature, °C", "watts": "Power, W", "mhz": "SM clock, MHz"}
# The power cap is where a GPU under load belongs.
MARKED = sum(SLOWDOWNS) & ~0x4

Point = tuple[float, float]


@dataclass(frozen=True)
class Plot:
    title: str
    lines: dict[int, list[Point]]
    """By the index of the GPU."""
    marks: list[Point]
    """Where a GPU was held back."""
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    """The places and texts of the ticks."""


def _step(span: float, most: int) -> float:
    """Return the least of 1, 2 or 5 times a power of ten that makes at most so many steps."""
    unit = 10.0 ** math.floor(math.log10(span / most))
    return next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= most)


def _plot(quantity: Quantity, series: Mapping[int, list[tuple[Sample, int]]]) -> Plot:
    values = [value for points in series.values() for _, value in points]
    last = max(1, *(sample["seconds"] for points in series.values() for sample, _ in points))
    # Or noise would fill the plot.
    step = _step(max(max(values) - min(values), max(values) / 5, 4), 4)
    low, high = math.ceil(min(values) / step) - 1, math.floor(max(values) / step) + 1
    unit, word = (60, "min") if last >= 120 else (1, "s")
    tick = _step(last / unit, 10)

    def place(sample: Sample, value: int) -> Point:
        return round(WIDTH * sample["seconds"] / last, 1), round(HEIGHT * (high - value / step) / (high - low), 1)

    return Plot(
        TITLES[quantity],
        {index: [place(*point) for point in points] for index, points in series.items()},
        [place(*one) for points in series.values() for one in points if (one[0]["slowdowns"] or 0) & MARKED],
        [(WIDTH * n * tick * unit / last, f"{n * tick:g} {word}") for n in range(int(last / unit / tick) + 1)],
        [(HEIGHT * (high - n) / (high - low), f"{n * step:g}") for n in range(low, high + 1)],
    )


def plots(samples: Mapping[int, list[Sample]]) -> Iterator[Plot]:
    """Yield one for each quantity that a GPU has told."""
    for quantity in TITLES:
        series = {
            index: points
            for index, own in samples.items()
            if (points := [(sample, value) for sample in own if (value := sample[quantity]) is not None])
        }
        if series:
            yield _plot(quantity, series)
