"""Figures as coordinates for the page to draw, in percent of the plot from its top left corner."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MOST_POINTS, MOST_DOTS = 400, 40
LOG_SCALE_FROM = 100  # largest over smallest value; one spike would flatten the rest of a linear plot

Points = Sequence[tuple[float, float]]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Curve:
    name: str
    line: str
    band: str  # the least and greatest values, where a point is the mean of several
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    restarts: list[float]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e9:
            return f"{value / size:.4g}{suffix}"
    return re.sub(r"\.?0*e-0?", "e-", f"{value:.3e}") if 0 < abs(value) < 0.001 else f"{value:.5g}"


def round_values(low: float, high: float, least_gap: float = 0) -> list[float]:
    """About five, evenly spaced, from at most `low` to at least `high`."""
    if high - low <= 1e-4 * abs(high):
        low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
    wanted = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(wanted))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def line_chart(
    title: str, series: dict[str, Points], *, last_step: float, restarts: Sequence[float], spiky: bool = False
) -> Chart | None:
    """None when there is nothing to draw. A `spiky` quantity gets a log scale if it needs one."""
    values = [value for points in series.values() for _, value in points]
    if not values:
        return None
    low, high = min(values), max(values)
    if logarithmic := spiky and low > 0 and high / low > LOG_SCALE_FROM:
        levels = round_values(math.log10(low), math.log10(high), least_gap=1)
    else:
        levels = round_values(low, high)

    def x(step: float) -> float:
        return round(100 * step / last_step, 2)

    def height(level: float) -> float:
        return round(100 * (levels[-1] - level) / (levels[-1] - levels[0]), 2)

    def y(value: float) -> float:
        return height(math.log10(value) if logarithmic else value)

    def curve(name: str, points: Points) -> Curve:
        width = math.ceil(len(points) / MOST_POINTS) or 1
        means, lows, highs = list[str](), list[str](), list[str]()
        for start in range(0, len(points), width):
            steps, part = zip(*points[start : start + width], strict=True)
            at = x(sum(steps) / len(steps))
            for outline, value in ((means, sum(part) / len(part)), (lows, min(part)), (highs, max(part))):
                outline.append(f"{at:g},{y(value):g}")
        dots = [(x(step), y(value), f"step {step:,}: {value:.5g}") for step, value in points[: MOST_DOTS + 1]]
        band = " ".join(highs + lows[::-1]) if width > 1 else ""
        return Curve(name, " ".join(means), band, dots if len(points) <= MOST_DOTS else [])

    return Chart(
        title=f"{title} (log scale)" if logarithmic else title,
        curves=[curve(name, points) for name, points in series.items()],
        x_ticks=[(x(step), short(step)) for step in round_values(0, last_step, least_gap=1) if step <= last_step],
        y_ticks=[(height(level), short(10**level if logarithmic else level)) for level in levels],
        restarts=sorted({round(x(step), 1) for step in restarts if step <= last_step}),
    )
