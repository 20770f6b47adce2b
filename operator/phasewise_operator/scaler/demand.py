"""Demand: how many fully used replicas the arriving work needs. Latency plays no part in it."""

import math
from dataclasses import dataclass

from phasewise_operator.scaler.costs import StepCost
from phasewise_operator.scaler.history import History
from phasewise_wire import metrics
from phasewise_wire.metrics import Metric, Outcome
from phasewise_wire.roles import Role

RATE_WINDOW_S = 20.0
LENGTH_WINDOW_S = 120.0
_USABLE_KV = 0.9  # the rest goes to part-filled blocks and to transfers in progress
_STEPS_IN_TTFT = 3  # the one that is running, the one that waits, and a prompt's own
# A stream that its client closes has a length too.
_ENDED = [
    metrics.RESPONSES.key(outcome) for outcome in (Outcome.COMPLETED, Outcome.ABANDONED, Outcome.FAILED)
]


@dataclass(frozen=True)
class Demand:
    replicas: float | None  # None: there is work, but what it costs is not known yet
    evidence: str
    waiting: bool = False  # requests are queued for this pool
    in_use: float = 0.0  # replicas that running answers fill
    most_useful: float = math.inf  # more replicas than this would stand empty
    unreachable: bool = False  # no size can meet the target


def prefill_demand(history: History, step: StepCost | None, target_s: float) -> Demand:
    arriving = history.rate(Role.ROUTER, metrics.ARRIVED_TOKENS.key(), RATE_WINDOW_S)
    waiting = _waiting(history, Role.PREFILL)
    if not arriving:
        return Demand(0.0, "No prompts are arriving.", waiting)
    if step is None:
        return Demand(None, "Prompts are arriving, but none has been computed yet.", waiting)
    # Short prompts keep a worker busy long before it is full, since a fuller one batches them.
    batch = min(
        step.largest_batch(target_s / _STEPS_IN_TTFT), _limit(history, Role.PREFILL, metrics.MAX_BATCH_TOKENS)
    )
    capacity = step.tokens_per_second(max(batch, step.batch)) * (1 + step.cached)
    evidence = f"{arriving:.0f} prompt tokens/s arrive, and a worker gets through {capacity:.0f}."
    return Demand(arriving / capacity, evidence, waiting)


def decode_demand(history: History, step: StepCost | None, target_s: float, now: float) -> Demand:
    waiting = _waiting(history, Role.DECODE)
    if step is None:
        return Demand(None if waiting else 0.0, "No answer has been decoded yet.", waiting)
    served = history.rate(Role.DECODE, metrics.STEP_TOKENS.key(Role.DECODE), RATE_WINDOW_S)
    due = _tokens_due(history, served, target_s, now)
    if not due and not served:
        return Demand(0.0, "No answers are being written.", waiting)
    alone = step.fixed + step.each
    unreachable = alone > target_s
    # Where the target cannot be met, keep steps within twice their least time.
    batch = min(
        step.largest_batch(2 * alone if unreachable else target_s),
        _USABLE_KV * _limit(history, Role.DECODE, metrics.KV_CAPACITY) / step.context,
        _limit(history, Role.DECODE, metrics.MAX_BATCH),
    )
    batch = max(batch, 1.0)
    capacity = step.tokens_per_second(batch)
    evidence = (
        f"{due:.0f} output tokens/s are due, and a worker makes {capacity:.0f} in batches of {batch:.0f}."
    )
    if unreachable:
        evidence += f" One request alone takes {alone * 1000:.0f} ms a token: no size meets the target."
    most_useful = max(1.0, due * alone - 0.1)
    return Demand(due / capacity, evidence, waiting, served / capacity, most_useful, unreachable)


def _tokens_due(history: History, served: float, target_s: float, now: float) -> float:
    """Output tokens a second: arrivals times the length of an answer.

    Ended answers show a rise in length only late, so what is served now counts too.
    """
    ended = sum(history.increase(Role.ROUTER, key, LENGTH_WINDOW_S, now) for key in _ENDED)
    if not ended:
        return served
    tokens = history.increase(Role.ROUTER, metrics.ANSWER_TOKENS.key(), LENGTH_WINDOW_S, now)
    length = max(0.0, tokens / ended - 1)  # prefill makes the first token
    # An answer's work is spread over its duration, so arrivals are averaged over as long.
    window = min(max(length * target_s, RATE_WINDOW_S), LENGTH_WINDOW_S)
    arriving = history.rate(Role.ROUTER, metrics.REQUESTS.key(), window)
    ending = sum(history.rate(Role.ROUTER, key, RATE_WINDOW_S) for key in _ENDED)
    # While more end than arrive, a backlog is clearing, and that part of what is served will not last.
    return max(length * arriving, served * arriving / ending if ending > arriving else served)


def _limit(history: History, role: Role, gauge: Metric) -> float:
    return min(history.gauges(role, gauge.key()), default=math.inf)


def _waiting(history: History, role: Role) -> bool:
    return any(history.gauges(Role.ROUTER, metrics.QUEUED.key(role)))
