"""The scaler's one entry point."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from phasewise_operator.scaler import verdicts
from phasewise_operator.scaler.costs import StepFit
from phasewise_operator.scaler.decision import Decision, Finding, PoolDecision, Reason
from phasewise_operator.scaler.demand import LENGTH_WINDOW_S, decode_demand, prefill_demand
from phasewise_operator.scaler.history import STALE_AFTER_S, History
from phasewise_operator.scaler.observation import Observation
from phasewise_operator.scaler.sizing import PoolState, PoolView, size_pool
from phasewise_operator.schema import seconds
from phasewise_operator.spec import Spec
from phasewise_wire.roles import POOLS, Role


@dataclass(frozen=True)
class ScalerState:
    history: History = field(default_factory=History)
    fits: Mapping[Role, StepFit] = field(default_factory=lambda: {role: StepFit(role) for role in POOLS})
    pools: Mapping[Role, PoolState] = field(default_factory=lambda: dict.fromkeys(POOLS, PoolState()))
    unseen: Mapping[str, float] = field(default_factory=dict)


def decide(
    state: ScalerState, observation: Observation, spec: Spec, now: float
) -> tuple[Decision, ScalerState]:
    """Size both pools. Call it as often as you like: nothing in it counts calls."""
    keep_s = max(seconds(spec.slo.window), LENGTH_WINDOW_S, STALE_AFTER_S)
    history, intervals = state.history.extended(observation.reading.samples, now, keep_s)
    fits = {role: fit.learned(intervals) for role, fit in state.fits.items()}
    unseen = verdicts.unseen_pods(state.unseen, history, observation, now)
    demands = {
        Role.PREFILL: prefill_demand(history, fits[Role.PREFILL].cost(), spec.slo.ttft.seconds),
        Role.DECODE: decode_demand(history, fits[Role.DECODE].cost(), spec.slo.itl.seconds, now),
    }
    delay = spec.scaling.scale_down_delay

    decisions, pools = {}, {}
    for role in POOLS:
        view = PoolView(
            size=observation.sizes[role],
            ready=len(observation.ready[role]),
            demand=demands[role] if history.seen(Role.ROUTER) else None,
            blind_spot=_blind_spot(history, observation, unseen, role),
            miss_ratio=verdicts.miss_ratio(history, spec.slo, role, now),
        )
        decisions[role], pools[role] = size_pool(
            state.pools[role], view, spec.pool(role), seconds(delay) if delay else None, now
        )
    decision = Decision(
        decisions,
        verdicts.slo_met(history, spec.slo, now),
        verdicts.metrics_available(history, observation, unseen, now),
        _scaling_limited(decisions),
    )
    return decision, ScalerState(history, fits, pools, unseen)


def _blind_spot(history: History, observation: Observation, unseen: Mapping[str, float], role: Role) -> str:
    if observation.reading.error:
        return observation.reading.error
    if not history.seen(Role.ROUTER):
        return "There are no metrics from the routers."
    pods = sorted(unseen.keys() & (observation.ready[role] | observation.ready[Role.ROUTER]))
    return f"It will not shrink while there are no metrics from {pods[0]}." if pods else ""


def _scaling_limited(decisions: Mapping[Role, PoolDecision]) -> Finding:
    if capped := [f"{role}.maxReplicas" for role in POOLS if decisions[role].reason is Reason.AT_MAX]:
        return Finding(True, Reason.AT_MAX, f"The demand needs more than {' and '.join(capped)}.")
    return Finding(False, "WithinBounds", "Both pools may have the size that they need.")
