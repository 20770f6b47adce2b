"""What a prompt token and a decode step cost on this hardware, learned from the workers' counters."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from phasewise_operator.scaler.history import Interval
from phasewise_wire import metrics
from phasewise_wire.roles import Role

_RECENT_HALF_LIFE_S = 30.0
_FIT_HALF_LIFE_S = 600.0
_FIT_UNITS = np.array([1.0, 32.0, 32_768.0])  # a step, requests, tokens of context
_FIT_RIDGE = np.diag([1e-3, 1e-6, 1e-6])
_DECODE_KEYS = [
    metric.key(Role.DECODE)
    for metric in (metrics.STEP_SECONDS, metrics.STEPS, metrics.STEP_TOKENS, metrics.STEP_CONTEXT)
]


def _decay(intervals: list[Interval], half_life_s: float) -> float:
    """Old figures fade only as new ones come, so an idle night forgets nothing."""
    return float(0.5 ** (max(interval.seconds for interval in intervals) / half_life_s))


@dataclass(frozen=True)
class PrefillCost:
    seconds: float = 0.0
    tokens: float = 0.0  # cached ones included, so that a good hit rate makes prompts cheap

    @property
    def per_token(self) -> float | None:
        return self.seconds / self.tokens if self.seconds and self.tokens else None

    def learned(self, intervals: list[Interval]) -> "PrefillCost":
        busy = metrics.STEP_SECONDS.key(Role.PREFILL)
        worked = [each for each in intervals if each.last.role is Role.PREFILL and each.increase(busy)]
        if not worked:
            return self
        keys = [metrics.PROMPT_TOKENS.key(source) for source in ("computed", "cached")]
        decay = _decay(worked, _RECENT_HALF_LIFE_S)
        return PrefillCost(
            self.seconds * decay + sum(each.increase(busy) for each in worked),
            self.tokens * decay + sum(each.increase(key) for each in worked for key in keys),
        )


@dataclass(frozen=True)
class StepCost:
    """A decode step takes `fixed + each * batch` seconds, at today's context lengths."""

    fixed: float
    each: float
    context: float  # tokens, for each request


@dataclass(frozen=True)
class DecodeCost:
    recent: NDArray[np.float64] = field(default_factory=lambda: np.zeros(4))  # sums of _DECODE_KEYS
    # Weighted least squares of a step's time on 1, its batch and its context: the sums of x x' and x y.
    xx: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 3)))
    xy: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))

    def learned(self, intervals: list[Interval]) -> "DecodeCost":
        decoding = [each for each in intervals if each.last.role is Role.DECODE]
        worked = [each for each in decoding if all(map(each.increase, _DECODE_KEYS))]
        if not worked:
            return self
        sums = np.array([[each.increase(key) for key in _DECODE_KEYS] for each in worked])
        busy, steps = sums[:, 0], sums[:, 1]
        x = sums[:, 1:] / steps[:, None] / _FIT_UNITS
        decay = _decay(worked, _FIT_HALF_LIFE_S)
        return DecodeCost(
            self.recent * _decay(worked, _RECENT_HALF_LIFE_S) + sums.sum(0),
            self.xx * decay + (x.T * busy) @ x,
            self.xy * decay + (x.T * busy) @ (busy / steps),
        )

    def step(self) -> StepCost | None:
        seconds, steps, tokens, context = map(float, self.recent)
        if not steps:
            return None
        step, batch, weight = seconds / steps, max(tokens / steps, 1), self.xx[0, 0]
        # Until batches vary, the fixed part cannot be told apart. Guess that a small batch adds little.
        guess = self.xy[0] / weight * max(0.5, 1 / (1 + 0.02 * self.xx[0, 1] / weight * _FIT_UNITS[1]))
        fit = np.linalg.lstsq(self.xx / weight + _FIT_RIDGE, self.xy / weight + _FIT_RIDGE @ [guess, 0, 0])[0]
        fixed = min(max(float(fit[0]), 0.0), 0.99 * step)
        return StepCost(fixed, (step - fixed) / batch, context / tokens)
