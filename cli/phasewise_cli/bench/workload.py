"""When requests are sent, and how long they are."""

import random
from itertools import accumulate, count, takewhile

from phasewise_cli.traces import Arrival


def replay(trace: list[Arrival], copies: int, duration_s: float | None, seed: int) -> list[Arrival]:
    """Each request `copies` times. The extra copies follow within a second, so they form no convoy."""
    spread = random.Random(seed)
    kept = [row for row in trace if duration_s is None or row.at < duration_s]
    return sorted(
        row._replace(at=row.at + spread.random() * bool(copy)) for row in kept for copy in range(copies)
    )


def poisson(
    rate: float, duration_s: float, input_tokens: int, output_tokens: int, seed: int
) -> list[Arrival]:
    gaps = random.Random(seed)
    times = accumulate((gaps.expovariate(rate) for _ in count()), initial=0.0)
    return [Arrival(at, input_tokens, output_tokens) for at in takewhile(lambda at: at < duration_s, times)]
