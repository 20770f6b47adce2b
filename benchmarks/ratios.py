"""What the benchmarks share: taking turns, and judging a ratio."""

import statistics
from collections.abc import Callable

ROUNDS = 5


def compare(
    name: str, unit: str, ours: Callable[[], float], theirs: Callable[[], float], floor: float
) -> bool:
    """Measure two rates in turns, after a warm-up, and print the ratio of their medians."""
    rounds = [(ours(), theirs()) for _ in range(1 + ROUNDS)][1:]
    sides = list(zip(*rounds, strict=True))
    ratio = statistics.median(sides[0]) / statistics.median(sides[1])
    figures = " against ".join(f"{statistics.median(s):,.0f} ({min(s):,.0f} to {max(s):,.0f})" for s in sides)
    verdict = "ok" if ratio >= floor else "SHORT"
    print(f"{name}: {figures} {unit} = {ratio:.2f}x, at least {floor}x: {verdict}", flush=True)
    return ratio >= floor
