"""What the benchmarks share: taking turns, and judging a ratio."""

import math
import statistics
from collections.abc import Callable, Sequence

ROUNDS = 5


def in_turns(*measures: Callable[[], float], rounds: int = ROUNDS) -> list[list[float]]:
    """Each measure's figures, after a round that warms up."""
    figures = [[measure() for measure in measures] for _ in range(1 + rounds)][1:]
    return [list(own) for own in zip(*figures, strict=True)]


def spread(figures: Sequence[float]) -> str:
    """The median, and the range."""
    median = statistics.median(figures)
    places = 0 if median >= 100 else 1 if median >= 10 else 2
    return f"{median:,.{places}f} ({min(figures):,.{places}f} to {max(figures):,.{places}f})"


def judge(what: str, figure: float, least: float = -math.inf, most: float = math.inf) -> bool:
    passed, bound = (
        least <= figure <= most,
        f"at least {least:g}" if most == math.inf else f"at most {most:g}",
    )
    print(f"{what} = {figure:,.3f}, {bound}: {'ok' if passed else 'SHORT'}", flush=True)
    return passed


def compare(name: str, ours: Sequence[float], theirs: Sequence[float], **bound: float) -> bool:
    """Judge the ratio of the medians."""
    ratio = statistics.median(ours) / statistics.median(theirs)
    return judge(f"{name}: {spread(ours)} against {spread(theirs)}", ratio, **bound)
