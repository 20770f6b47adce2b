"""What a step costs on this hardware, learned from the workers' counters."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from phasewise_operator.scaler.history import Interval
from phasewise_wire import metrics
from phasewise_wire.roles import Role

_RECENT_HALF_LIFE_S = 30.0
_FIT_HALF_LIFE_S = 600.0
_RIDGE = np.diag([1e-3, 1e-6, 1e-6])  # batches that vary by 3% outweigh the first guess
_STEP_METRICS = (metrics.STEP_SECONDS, metrics.STEPS, metrics.STEP_TOKENS, metrics.STEP_CONTEXT)


@dataclass(frozen=True)
class StepCost:
    """A step over `batch` tokens takes `fixed + each * batch` seconds, at today's context lengths."""

    fixed: float
    each: float
    batch: float  # of recent steps
    context: float  # for each token computed
    cached: float  # prompt tokens found in the cache, for each token computed

    def largest_batch(self, seconds: float) -> float:
        return (seconds - self.fixed) / self.each

    def tokens_per_second(self, batch: float) -> float:
        return batch / (self.fixed + self.each * batch)


@dataclass(frozen=True)
class StepFit:
    """One pool's steps. Old figures fade only as new ones come, so an idle night forgets nothing."""

    role: Role
    # Sums of _STEP_METRICS, and of cached tokens.
    recent: NDArray[np.float64] = field(default_factory=lambda: np.zeros(5))
    # Weighted least squares of a step's time on 1, its batch and its context: the sums of x x' and x y.
    xx: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 3)))
    xy: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))

    def learned(self, intervals: list[Interval]) -> "StepFit":
        keys = [metric.key(self.role) for metric in _STEP_METRICS]
        worked = [each for each in intervals if each.last.role is self.role and all(map(each.increase, keys))]
        if not worked:
            return self
        keys.append(metrics.PROMPT_TOKENS.key("cached"))
        sums = np.array([[each.increase(key) for key in keys] for each in worked])
        busy, steps = sums[:, 0], sums[:, 1]
        x = sums[:, 1:4] / steps[:, None]
        elapsed = max(each.seconds for each in worked)
        decay = 0.5 ** (elapsed / _FIT_HALF_LIFE_S)
        return StepFit(
            self.role,
            self.recent * 0.5 ** (elapsed / _RECENT_HALF_LIFE_S) + sums.sum(0),
            self.xx * decay + (x.T * busy) @ x,
            self.xy * decay + (x.T * busy) @ (busy / steps),
        )

    def cost(self) -> StepCost | None:
        seconds, steps, tokens, context, cached = map(float, self.recent)
        if not steps:
            return None
        step, batch = seconds / steps, max(tokens / steps, 1)
        fixed = min(max(self._fixed_part(), 0.0), 0.99 * step)
        return StepCost(fixed, (step - fixed) / batch, batch, context / tokens, cached / tokens)

    def _fixed_part(self) -> float:
        weight = self.xx[0, 0]
        means = self.xx[0] / weight
        xx, xy = self.xx / np.outer(means, means) / weight, self.xy / means / weight
        # Until batches vary, the fixed part cannot be told apart. Prefill is bound by compute, so guess
        # that it has none. Decode is bound by memory, so guess that a small batch adds little.
        share = 0.0 if self.role is Role.PREFILL else max(0.5, 1 / (1 + 0.02 * means[1]))
        return float(np.linalg.lstsq(xx + _RIDGE, xy + _RIDGE @ [share * xy[0], 0, 0])[0][0])
