"""Demand: how many fully used replicas the arriving work needs. Latency plays no part in it."""

import math
from dataclasses import dataclass

from phasewise_operator.scaler.costs import DecodeCost, PrefillCost
from phasewise_operator.scaler.history import History
from phasewise_wire import metrics
from phasewise_wire.metrics import Outcome
from phasewise_wire.roles import Role

RATE_WINDOW_S = 20.0
LENGTH_WINDOW_S = 120.0
_USABLE_KV = 0.9  # the rest goes to part-filled blocks and to transfers in progress


@dataclass(frozen=True)
class Demand:
    replicas: float | None  # None: there is work, but what it costs is not known yet
    evidence: str
    waiting: bool = False  # requests are queued for this pool
    in_use: float = 0.0  # replicas that running answers fill
    most_useful: float = math.inf  # more replicas than this would stand empty
    unreachable: bool = False  # no size can meet the target


def prefill_demand(history: History, cost: PrefillCost) -> Demand:
    arriving = history.rate(Role.ROUTER, metrics.ARRIVED_TOKENS.key(), RATE_WINDOW_S)
    waiting = _waiting(history, Role.PREFILL)
    if not arriving:
        return Demand(0.0, "No prompts are arriving.", waiting)
    if cost.per_token is None:
        return Demand(None, "Prompts are arriving, but none has been computed yet.", waiting)
    evidence = f"{arriving:.0f} prompt tokens/s arrive, and a worker computes {1 / cost.per_token:.0f}."
    return Demand(arriving * cost.per_token, evidence, waiting)


def decode_demand(history: History, cost: DecodeCost, target_s: float, now: float) -> Demand:
    step, waiting = cost.step(), _waiting(history, Role.DECODE)
    if step is None:
        return Demand(None if waiting else 0.0, "No answer has been decoded yet.", waiting)
    served = history.rate(Role.DECODE, metrics.STEP_TOKENS.key(Role.DECODE), RATE_WINDOW_S)
    wanted = _tokens_due(history, served, target_s, now)
    if not wanted and not served:
        return Demand(0.0, "No answers are being written.", waiting)
    alone = step.fixed + step.each
    unreachable = alone > target_s
    # Where the target cannot be met, keep steps within twice their least time.
    batch = ((2 * alone if unreachable else target_s) - step.fixed) / step.each
    kv_tokens = min(history.gauges(Role.DECODE, metrics.KV_CAPACITY.key()), default=math.inf)
    most = min(history.gauges(Role.DECODE, metrics.MAX_BATCH.key()), default=math.inf)
    batch = max(1.0, min(batch, _USABLE_KV * kv_tokens / step.context, most))
    capacity = batch / (step.fixed + step.each * batch)
    evidence = (
        f"{wanted:.0f} output tokens/s are due, and a worker makes {capacity:.0f} in batches of {batch:.0f}."
    )
    if unreachable:
        evidence += f" One request alone takes {alone * 1000:.0f} ms a token: no size meets the target."
    most_useful = max(1.0, wanted * alone - 0.1)
    return Demand(wanted / capacity, evidence, waiting, served / capacity, most_useful, unreachable)


def _tokens_due(history: History, served: float, target_s: float, now: float) -> float:
    """Output tokens a second: arrivals times the length of an answer.

    Finished answers show a rise in length only late, so what is served now counts too.
    """
    finished, arrived = metrics.RESPONSES.key(Outcome.COMPLETED), metrics.REQUESTS.key()
    completed = history.increase(Role.ROUTER, finished, LENGTH_WINDOW_S, now)
    if not completed:
        return served
    tokens = history.increase(Role.ROUTER, metrics.ANSWER_TOKENS.key(), LENGTH_WINDOW_S, now)
    length = max(0.0, tokens / completed - 1)  # prefill makes the first token
    # An answer's work is spread over its duration, so arrivals are averaged over as long.
    arriving = history.rate(Role.ROUTER, arrived, min(max(length * target_s, RATE_WINDOW_S), LENGTH_WINDOW_S))
    finishing = history.rate(Role.ROUTER, finished, RATE_WINDOW_S)
    # While more finish than arrive, a backlog is clearing, and that part of what is served will not last.
    return max(length * arriving, served * arriving / finishing if finishing > arriving else served)


def _waiting(history: History, role: Role) -> bool:
    return any(history.gauges(Role.ROUTER, metrics.QUEUED.key(role)))
