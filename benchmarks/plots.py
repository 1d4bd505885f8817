"""Time per turn and bytes stored, against the length of the conversation."""

import statistics
from pathlib import Path
from typing import Any

_SMOOTHED_OVER = 10  # turns


def draw(folder: Path, results: dict[str, tuple[dict[str, Any], dict[str, Any]]]) -> None:
    times = {
        title: {name: _smoothed(each) for name, each in found.items()}
        for title, (found, _) in results.items()
    }
    sizes = {
        title: {name: {t: size / 1e6 for t, size in each.items()} for name, each in found.items()}
        for title, (_, found) in results.items()
    }
    _panels(folder / "time-per-turn.png", "Time per turn (ms)", "linear", times)
    _panels(folder / "bytes-stored.png", "Stored (MB)", "log", sizes)


def _smoothed(seconds: list[float]) -> dict[int, float]:
    ends = range(_SMOOTHED_OVER, len(seconds) + 1, _SMOOTHED_OVER)
    return {end: 1e3 * statistics.fmean(seconds[end - _SMOOTHED_OVER : end]) for end in ends}


def _panels(path: Path, label: str, scale: str, groups: dict[str, dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=scale == "log")
    for panel, (title, lines) in zip(panels, groups.items(), strict=True):
        for name, points in lines.items():
            style = "-" if "Checkpointer" in name else "--"
            panel.plot(list(points), list(points.values()), style, label=name)
        panel.set(title=title, xlabel="Turns", yscale=scale)
        panel.grid(alpha=0.3)
        panel.legend(fontsize=8)
    panels[0].set_ylabel(label)
    figure.savefig(path, dpi=90)
    print(f"\nDrew {path}")
