"""Measuring rivals in turn, and printing Markdown tables."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
divisor = 1  # of every number of rounds; `--quick` raises it


def scaled(rounds: int) -> int:
    return math.ceil(rounds / divisor)


def samples(rounds: int, *rivals: Callable[[], T]) -> list[list[T]]:
    """Each rival's results. They take turns, so that a slow minute slows them all."""
    results: list[list[T]] = [[] for _ in rivals]
    for round in range(scaled(rounds)):
        order = list(zip(results, rivals, strict=True))
        for taken, rival in reversed(order) if round % 2 else order:
            gc.collect()
            taken.append(rival())
    return results


def medians(rounds: int, *rivals: Callable[[], float]) -> list[float]:
    return [statistics.median(taken) for taken in samples(rounds, *rivals)]


def median_of_each(runs: Iterable[Sequence[float]]) -> list[float]:
    """The median at each position of runs that have the same length."""
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def timed(work: Callable[[], object], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.3g} MB"


def kilobytes(size: float) -> str:
    return f"{size / 1e3:.1f} KB"


def beside(show: Callable[[float], str], ours: float, *peers: float) -> list[str]:
    """Our figure, then each peer's with its ratio to ours."""
    return [show(ours), *(f"{show(peer)} ({peer / ours:.2f})" for peer in peers)]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
