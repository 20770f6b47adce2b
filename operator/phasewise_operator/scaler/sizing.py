"""One pool's size: the forecast plus headroom, at once upwards and with care downwards."""

import math
from dataclasses import dataclass, field, replace

from phasewise_operator.scaler.bursts import burst_size
from phasewise_operator.scaler.decision import PoolDecision, Reason
from phasewise_operator.scaler.demand import Demand
from phasewise_operator.scaler.forecast import Forecast
from phasewise_operator.scaler.headroom import Headroom, Misses
from phasewise_operator.scaler.numeric import clamp
from phasewise_operator.scaler.starts import Starts
from phasewise_operator.spec import Pool

_SHORTEST_DELAY_S, _LONGEST_DELAY_S = 60.0, 1800.0
_IDLE_COLD_STARTS = 5
_WAKING_DEMAND = 0.25  # that a season must foresee, to wake an idle pool


@dataclass(frozen=True)
class PoolState:
    forecast: Forecast = field(default_factory=Forecast)
    headroom: Headroom = field(default_factory=Headroom)
    starts: Starts = field(default_factory=Starts)
    floors: tuple[tuple[float, int], ...] = ()  # until when each size is kept
    active_at: float | None = None  # when the pool last had work
    advice: int | None = None  # the size that it last asked for, before any limit

    @property
    def horizon_s(self) -> float:
        return self.starts.cold_start_s + self.forecast.window_s


@dataclass(frozen=True)
class PoolView:
    size: int
    ready: int
    demand: Demand | None  # None: there are no metrics
    misses: Misses
    at: float  # of the routers' latest scrape
    window_s: float
    partial: bool  # some of the traffic may be missing from the demand
    blind_spot: str  # why the metrics may say too little; empty if they are whole
    incurable: str  # why no size meets the target; empty if one does
    least_if_blind: int  # with no metrics, nothing would wake the pool


@dataclass(frozen=True)
class Need:
    replicas: int  # to have a cold start from now
    keep: int  # of those that it has
    demand: float
    spread: float
    evidence: str
    idle: bool = False


def learn(state: PoolState, view: PoolView, now: float) -> PoolState:
    state = replace(state, starts=state.starts.observed(view.size, view.ready, now))
    demand, forecast = view.demand, state.forecast
    if demand is None:
        return replace(state, active_at=now)  # unknown is not idle
    untried = view.size and not view.ready and not state.starts.took_s  # the first worker gets to start
    if demand.active or view.partial or untried or state.active_at is None:
        state = replace(state, active_at=view.at)
    elapsed = view.window_s if forecast.at is None else view.at - forecast.at
    # The same scrape is seen many times. A clock that was set back starts a new reckoning.
    if demand.replicas is None or -_SHORTEST_DELAY_S < elapsed < 0.5:
        return state
    seen = max(demand.replicas, *forecast.ahead(0)) if view.partial else demand.replicas
    state = replace(state, forecast=forecast.observed(seen, view.at, view.window_s, state.horizon_s))

    # Misses say nothing of headroom while a limit, or a start that is overdue, denies the pool its size.
    overdue = any(now - since > 2 * state.horizon_s for since, _ in state.starts.asked)
    advice = state.advice or 0
    if demand.unreachable or not demand.active or (view.ready < advice and (view.size < advice or overdue)):
        return state
    settled = view.ready >= max(view.size, demand.replicas)
    elapsed = clamp(elapsed, 1, view.window_s)
    return replace(state, headroom=state.headroom.steered(view.misses, elapsed, settled))


def size_pool(
    state: PoolState, view: PoolView, pool: Pool, percentile: float, delay_s: float | None, now: float
) -> tuple[PoolDecision, Need, PoolState]:
    """`delay_s` is the user's scale-down delay, which replaces every learned one."""

    def delay(cold_starts: float) -> float:
        learned = clamp(cold_starts * state.starts.cold_start_s, _SHORTEST_DELAY_S, _LONGEST_DELAY_S)
        return learned if delay_s is None else delay_s

    need = _need(state, view, pool, percentile, delay(_IDLE_COLD_STARTS))
    floors = [*(() if need.idle else state.floors), (now + (delay_s or 0), need.keep)]
    if view.ready < view.size:  # a start is not given up for a short dip
        floors.append((now + delay(0.5), need.replicas))
    if state.advice is None or view.demand is None or view.partial:
        floors.append((now + delay(2), view.size))
    if state.forecast.fell_at is not None and delay_s is None:  # a fall that nothing foretold must last
        floors.append((min(state.forecast.fell_at, now) + delay(1), view.size))
    if view.blind_spot or (view.demand and view.demand.backlog):
        floors.append((now, view.size))
    floors = _binding(floors, view.size, now)

    replicas = pool.clamp(max(need.replicas, *(size for _, size in floors)))
    reason, evidence = _reason(view, pool, need, replicas), need.evidence
    if reason is Reason.SCALE_DOWN_DELAYED:
        wait_s = floors[0][0] - now
        evidence += f" It shrinks if that lasts another {wait_s:.0f} s." if wait_s else " Work is left over."
    message = " ".join(filter(None, (evidence, view.incurable, view.blind_spot)))
    decision = PoolDecision(replicas, reason, message, cold_start_s=state.starts.cold_start_s)
    return decision, need, replace(state, floors=tuple(floors), advice=replicas)


def _need(state: PoolState, view: PoolView, pool: Pool, percentile: float, idle_after_s: float) -> Need:
    """Demand is work that arrives, not work that waits, so it does not grow while replicas start."""
    demand, forecast, horizon_s = view.demand, state.forecast, state.horizon_s
    if demand is None:
        held = max(view.size, view.least_if_blind)
        return Need(held, held, held, 0, "The size is held." if held == view.size else "One worker is kept.")
    if demand.replicas is None:
        held = max(view.size, view.ready + demand.backlog, 1)
        return Need(held, held, held, 0, demand.evidence)
    *sooner, later = forecast.ahead(forecast.window_s, horizon_s / 2, horizon_s)
    foreseen = forecast.period_s and max(*sooner, later) > _WAKING_DEMAND
    idle_s = view.at - (state.active_at or view.at) if view.size else math.inf
    if not demand.active and not foreseen and idle_s >= idle_after_s:
        return Need(0, 0, 0, 0, demand.evidence, idle=True)

    spreads, spread = state.headroom.spreads(percentile, horizon_s), forecast.spread(later)
    size = later + spreads * spread
    cycle = f", on a cycle of {forecast.period_s / 60:.0f} min" if forecast.period_s else ""
    evidence = (
        f"{demand.evidence} Demand is {demand.replicas:.2f} now, and {later:.2f} in {horizon_s:.0f} s{cycle}."
        f" {later:.2f} + headroom {spreads:.2f} x spread {spread:.2f} = {size:.2f}."
    )
    if view.misses.charged > 2 * view.misses.allowed and demand.replicas - spread > max(later, view.size):
        size = max(size, demand.replicas)
        evidence += " Requests miss, so it needs no less than the demand now."
    bursts = (
        0.0 if forecast.period_s else burst_size(forecast.seasons[0], forecast.window_s, 1 - percentile / 100)
    )
    if bursts > max(size, 1):
        size, evidence = bursts, f"{evidence} The last hour's bursts needed {bursts:.2f}."
    # A replica goes only when it is surplus by a margin, which is wider where it takes longer to get back.
    peak, margin = max(*sooner, later), 0.15 + math.sqrt(horizon_s) / 100
    keep = max(size, peak + (spreads + margin) * forecast.spread(peak), demand.in_use)
    most = math.inf if foreseen else max(1.0, demand.streams_each * max(peak, bursts) - 0.1)
    if most < size:
        evidence += f" There are streams for only {math.ceil(most)}."
    replicas, kept = (
        math.ceil(clamp(min(each, most), 1, 1e9)) + pool.spare_replicas for each in (size, keep)
    )
    if pool.spare_replicas:
        evidence += f" {pool.spare_replicas} spare."
    evidence += f" It needs {replicas}" + (
        f", and keeps up to {kept}." if replicas < min(kept, view.size) else "."
    )
    return Need(replicas, kept, later, spread, evidence)


def _binding(floors: list[tuple[float, int]], most: int, now: float) -> list[tuple[float, int]]:
    """Those that no larger and longer one covers, largest first. A floor never grows a pool."""
    binding: list[tuple[float, int]] = []
    for size, until in sorted(((min(size, most), until) for until, size in floors), reverse=True):
        if until >= now and (not binding or until > binding[-1][0]):
            binding.append((until, size))
    return binding


def _reason(view: PoolView, pool: Pool, need: Need, replicas: int) -> Reason:
    demand = view.demand
    if view.size != pool.clamp(view.size):
        return Reason.BOUNDS_CHANGED
    if demand is None or (view.blind_spot and need.replicas < view.size):
        return Reason.METRICS_MISSING
    if need.replicas > pool.max_replicas:
        return Reason.AT_MAX
    if replicas > view.size or replicas == need.replicas > max(view.ready, pool.min_replicas):
        if not view.ready:
            return Reason.WAKING
        return Reason.OVERLOADED if demand.replicas is None else Reason.DEMAND_RISING
    if replicas == view.size > pool.clamp(need.keep):
        return Reason.SCALE_DOWN_DELAYED
    if not demand.active and (need.idle or replicas == pool.clamp(1)):
        return Reason.IDLE
    if replicas < view.size:
        return Reason.DEMAND_FALLING
    return Reason.TARGET_UNREACHABLE if view.incurable else Reason.STEADY
