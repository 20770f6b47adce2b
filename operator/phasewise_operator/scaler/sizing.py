"""One pool's size: demand plus headroom, at once upwards and after a delay downwards."""

import math
from dataclasses import dataclass, replace

from phasewise_operator.scaler.decision import PoolDecision, Reason
from phasewise_operator.scaler.demand import Demand
from phasewise_operator.spec import Pool

_LEAST_HEADROOM, _MOST_HEADROOM = 0.5, 2.0
_HEADROOM_RISE_S = 120.0  # to gain 1 while twice the allowed share misses
_HEADROOM_FALL_S = 900.0  # to lose 1 while none does
_SETTLE_S = 90.0
_SHORTEST_DELAY_S, _LONGEST_DELAY_S = 60.0, 1800.0


@dataclass(frozen=True)
class PoolState:
    headroom: float = _LEAST_HEADROOM  # replicas for each square root of demand
    cold_start_s: float = 0.0
    starting: tuple[float, int] | None = None  # since when we have waited, and for what size
    needs: tuple[tuple[float, int], ...] = ()  # when each size was last needed, largest first
    short_at: float = -math.inf  # when the pool last lacked replicas
    at: float | None = None


@dataclass(frozen=True)
class PoolView:
    size: int
    ready: int
    demand: Demand | None  # None: there are no metrics
    blind_spot: str  # why the metrics may say too little; empty if they are whole
    miss_ratio: float  # recent misses that replicas can cure, over those allowed


def size_pool(
    state: PoolState, view: PoolView, pool: Pool, delay_s: float | None, now: float
) -> tuple[PoolDecision, PoolState]:
    state = _steer_headroom(state, view, now)
    if delay_s is None:
        delay_s = min(max(2 * state.cold_start_s, _SHORTEST_DELAY_S), _LONGEST_DELAY_S)
    need, evidence = _need(view, state.headroom)

    # Missing data, a queue, and having only just begun to watch are each a reason not to shrink.
    unsure = bool(view.blind_spot) or (view.demand and view.demand.waiting) or state.at is None
    in_use = view.size if unsure or not view.demand else math.ceil(min(view.demand.in_use, view.size))
    floor = pool.clamp(max(need, in_use))
    needs = (*((at, size) for at, size in state.needs if size > floor and now - at < delay_s), (now, floor))
    replicas = pool.clamp(max(floor, min(view.size, needs[0][1])))

    reason = _reason(view, pool, need, replicas)
    if reason is Reason.SCALE_DOWN_DELAYED:
        evidence += f" It shrinks once that has held for {delay_s:.0f} s with no work left over."
    decision = PoolDecision(replicas, reason, f"{evidence} {view.blind_spot}".strip())
    return decision, replace(_learn_cold_start(state, view.ready, replicas, now), needs=needs, at=now)


def _need(view: PoolView, headroom: float) -> tuple[int, str]:
    """Demand is work that arrives, not work that waits, so it does not grow while replicas start."""
    demand = view.demand
    if demand is None:
        return view.size, "The size is held."
    if demand.replicas is None:
        return max(view.size, view.ready + demand.waiting), demand.evidence
    if not demand.replicas:
        return 0, demand.evidence
    spare = headroom * math.sqrt(demand.replicas)
    need = math.ceil(min(demand.replicas + spare, demand.most_useful, 1e9))
    return need, f"{demand.evidence} Demand {demand.replicas:.1f} + headroom {spare:.1f} needs {need}."


def _reason(view: PoolView, pool: Pool, need: int, replicas: int) -> Reason:
    demand = view.demand
    if view.size != pool.clamp(view.size):
        return Reason.BOUNDS_CHANGED
    if demand is None or (view.blind_spot and need < view.size):
        return Reason.METRICS_MISSING
    if need > pool.max_replicas:
        return Reason.AT_MAX
    if replicas > view.size or (replicas == need and need > max(view.ready, pool.min_replicas)):
        return Reason.OVERLOADED if demand.replicas is None else Reason.DEMAND_RISING
    if replicas > pool.clamp(need) and replicas == view.size:
        return Reason.SCALE_DOWN_DELAYED
    if demand.replicas == 0:
        return Reason.IDLE
    if replicas < view.size:
        return Reason.DEMAND_FALLING
    return Reason.TARGET_UNREACHABLE if demand.unreachable else Reason.STEADY


def _learn_cold_start(state: PoolState, ready: int, size: int, now: float) -> PoolState:
    if state.starting is None:
        return replace(state, starting=(now, ready + 1)) if ready < size else state
    since, awaited = state.starting
    if ready >= awaited:
        # One quick start on a warm node says little about the next.
        return replace(state, cold_start_s=max(now - since, 0.8 * state.cold_start_s), starting=None)
    return state if size >= awaited else replace(state, starting=None)


def _steer_headroom(state: PoolState, view: PoolView, now: float) -> PoolState:
    """Misses while the pool lacks replicas, or clears what queued up then, say nothing of headroom."""
    demand, elapsed = view.demand, 0.0 if state.at is None else min(max(now - state.at, 0.0), 60.0)
    if demand is None or demand.replicas is None:
        return state
    clearing = demand.waiting and state.short_at == state.at
    if clearing or view.ready < max(view.size, demand.replicas):
        return replace(state, short_at=now)
    if view.miss_ratio <= 1:
        change = (view.miss_ratio - 1) * elapsed / _HEADROOM_FALL_S
    elif now - state.short_at > _SETTLE_S and not demand.unreachable:
        change = min(view.miss_ratio - 1, 1) * elapsed / _HEADROOM_RISE_S
    else:
        return state
    return replace(state, headroom=min(max(state.headroom + change, _LEAST_HEADROOM), _MOST_HEADROOM))
