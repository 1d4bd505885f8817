"""Time per turn and memory held, against the length of the conversation."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Lines = dict[str, dict[int, float]]  # for each saver, its figure at some turns
_SMOOTHED_OVER = 10  # turns


def time_per_turn(path: Path, seconds: dict[str, list[float]]) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    panel = figure.subplots()
    _draw(panel, {name: _smoothed(each) for name, each in seconds.items()}, unit=1e-3)
    panel.set(xlabel="Turns", ylabel="Time per turn (ms)")
    panel.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def growth_by_shape(path: Path, shapes: dict[str, Lines]) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    panels = figure.subplots(2, len(shapes) // 2, sharex=True)
    for panel, (title, lines) in zip(panels.flat, shapes.items(), strict=True):
        _draw(panel, lines, unit=1e6)
        panel.set_title(title, fontsize=10)
    panels[0, 0].legend(fontsize=8)
    figure.supxlabel("Turns")
    figure.supylabel("Memory held (MB)")
    figure.savefig(path, dpi=90)


def _smoothed(seconds: list[float]) -> dict[int, float]:
    ends = range(_SMOOTHED_OVER, len(seconds) + 1, _SMOOTHED_OVER)
    return {end: statistics.fmean(seconds[end - _SMOOTHED_OVER : end]) for end in ends}


def _draw(panel: Any, lines: Lines, unit: float) -> None:
    for name, points in lines.items():
        style = "-" if "Checkpointer" in name else "--"
        panel.plot(list(points), [value / unit for value in points.values()], style, label=name)
    panel.set_ylim(bottom=0)
    panel.grid(alpha=0.3)
