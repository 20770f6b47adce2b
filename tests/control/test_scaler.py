from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phasewise_operator.scaler.decision import Reason
from phasewise_operator.scaler.observation import Observation, Reading, Sample
from phasewise_operator.scaler.step import ScalerState, decide
from phasewise_operator.signals.series import SIGNALS
from phasewise_wire import metrics
from phasewise_wire.roles import POOLS, Role
from tests.control.plant import Plant
from tests.support.resources import service

CHAT = {"prompt": 1000, "answer": 200}
every_scrape_interval = pytest.mark.parametrize("scrape", [5, 15, 60])


def reasons(plant):
    return tuple(plant.decision.pools[role].reason for role in POOLS)


def test_long_prompts_grow_prefill_alone():
    plant = Plant()
    assert {decode for _, decode in plant.run(900, 5, prompt=6000, answer=2)} == {1}
    assert plant.sizes == (4, 1)


def test_long_answers_grow_decode_alone():
    plant = Plant()
    assert {prefill for prefill, _ in plant.run(900, 7, prompt=100, answer=1500)} == {1}
    assert plant.sizes == (1, 5)  # a worker makes 2,940 tokens a second within 40 ms: 3.6, and headroom
    assert plant.decision.slo_met.holds


def test_a_tighter_itl_target_or_a_smaller_cache_needs_more_decode_workers():
    def settled(**options):
        plant = Plant(**options)
        plant.run(900, 20, **CHAT)
        return plant.sizes

    usual = settled()
    tight = settled(slo={"itl": {"target": "20ms"}})
    small = settled(kv_tokens=20_000)
    assert usual[0] == tight[0] == small[0]
    assert usual[1] < tight[1]
    assert usual[1] < small[1]


def test_one_stream_keeps_a_worker_busy_and_needs_no_second():
    assert set(Plant().run(900, 1 / 8, prompt=100, answer=500)) == {(1, 1)}


def test_short_prompts_keep_a_worker_busy_and_need_no_second():
    plant = Plant()
    plant.prefill_step_s = 0.024
    assert plant.run(900, 150, prompt=20)[-1] == (1, 1)


def test_streams_that_clients_close_are_no_more_demand_than_short_answers():
    closed = Plant()
    closed.abandoned = 0.98
    assert closed.run(600, 10, **CHAT) == Plant().run(600, 10, **CHAT)


@every_scrape_interval
def test_s1_neither_pool_shrinks_while_prometheus_is_down(scrape):
    plant = Plant(scrape=scrape)
    steady = plant.run(1200, 30, **CHAT)[-1]
    assert min(steady) > 1
    plant.error = "Prometheus at here cannot be reached."
    assert set(plant.run(3600, 30, **CHAT)) == {steady}
    found = plant.decision.metrics_available
    assert (found.holds, plant.decision.slo_met.holds) == (False, None)
    assert "cannot be reached" in found.message
    assert reasons(plant) == (Reason.METRICS_MISSING,) * 2
    plant.error = None
    assert set(plant.run(600, 30, **CHAT)) == {steady}
    assert plant.decision.metrics_available.holds


@pytest.mark.parametrize("role", list(Role))
def test_a_pod_without_series_is_unknown_so_its_pool_does_not_shrink(role):
    plant = Plant()
    prefill, decode = plant.run(900, 30, **CHAT)[-1]
    plant.hidden = {plant.pods[role][0].name}
    plant.run(900, 0)
    assert plant.sizes == {"router": (prefill, decode), "prefill": (prefill, 1), "decode": (1, decode)}[role]
    found = plant.decision.metrics_available
    assert found.holds is False
    assert f"{role} pods" in found.message
    assert "{selector}" in found.message


@every_scrape_interval
def test_s4_both_pools_return_to_their_minimum_when_traffic_ends(scrape):
    plant = Plant(scrape=scrape, decode=2)
    plant.spec = service(prefill={"maxReplicas": 9}, decode={"minReplicas": 2, "maxReplicas": 9}).spec
    assert min(plant.run(900, 40, **CHAT)[-1]) > 2
    plant.run(900, 0)
    assert plant.sizes == (1, 2)
    assert reasons(plant) == (Reason.IDLE,) * 2
    assert (plant.decision.slo_met.holds, plant.decision.slo_met.reason) == (None, "TooFewRequests")


@every_scrape_interval
@pytest.mark.parametrize(
    ("pool", "load"), [(0, {"rate": 30}), (1, {"rate": 6, "prompt": 100, "answer": 1400})]
)
def test_s6_a_slow_start_asks_for_about_four_and_not_for_more_each_cycle(scrape, pool, load):
    plant = Plant(prefill=2, decode=2, cold_start=10 * scrape, scrape=scrape, call_every=scrape)
    sizes = [each[pool] for each in plant.run(10 * scrape, **load)]
    assert 4 <= max(sizes) <= 5
    sizes = [each[pool] for each in plant.run(5400, **load)]
    assert max(sizes) <= 6
    assert sizes[-1] == 4


def test_how_often_it_is_called_does_not_change_where_it_settles():
    assert len({Plant(call_every=every).run(1200, 30, **CHAT)[-1] for every in (1, 5, 15, 60)}) == 1


def test_demand_that_jitters_around_a_boundary_does_not_flap():
    plant = Plant(prefill=4)
    sizes = [size for cycle in range(100) for size in plant.run(15, 31 * (0.9, 1.1)[cycle // 2 % 2])]
    assert len(set(sizes[len(sizes) // 4 :])) == 1


def test_misses_raise_the_headroom_unless_replicas_cannot_cure_them():
    def size_after_misses(stage):
        plant = Plant(prefill=4)
        for _ in range(300):
            plant.router[metrics.MISSES.key("ttft", stage)] += 6
            plant.run(1, 30)
        assert (plant.decision.slo_met.holds, plant.decision.slo_met.reason) == (False, "TTFTMissed")
        return plant.sizes[0]

    assert size_after_misses("prefill_queue") > 4
    assert size_after_misses("prefill") == size_after_misses("decode_queue") == 4


def test_a_target_below_one_step_does_not_run_the_pool_to_its_maximum():
    plant = Plant(slo={"itl": {"target": "10ms"}})
    plant.run(1800, 5, **CHAT)
    assert plant.sizes[1] <= 2
    assert reasons(plant)[1] is Reason.TARGET_UNREACHABLE


def test_a_pool_at_its_maximum_says_so():
    plant = Plant()
    plant.spec = service(prefill={"maxReplicas": 2}).spec
    plant.run(120, 50)
    assert (plant.sizes[0], reasons(plant)[0]) == (2, Reason.AT_MAX)
    assert plant.decision.scaling_limited.holds
    assert "prefill.maxReplicas" in plant.decision.scaling_limited.message


@pytest.mark.parametrize(
    ("options", "delay"), [({}, 60), ({"cold_start": 300}, 600), ({"scaling": {"scaleDownDelay": "3m"}}, 180)]
)
def test_the_scale_down_delay_is_twice_the_cold_start_unless_set(options, delay):
    plant = Plant(scrape=5, **options)
    steady = plant.run(3600, 30)[-1]
    assert set(plant.run(delay - 10, 0)) == {steady}
    assert reasons(plant)[0] is Reason.SCALE_DOWN_DELAYED
    assert plant.run(50, 0)[-1] == (1, 1)


def test_a_new_scaler_watches_for_a_whole_delay_before_it_shrinks():
    plant = Plant(scrape=5)
    steady = plant.run(600, 30)[-1]
    plant.state = ScalerState()
    assert set(plant.run(55, 0)) == {steady}


def test_a_router_that_restarts_is_no_change_in_demand():
    plant = Plant()
    steady = plant.run(1200, 30, **CHAT)[-1]
    plant.router.clear()
    assert set(plant.run(600, 30, **CHAT)) == {steady}


def test_an_older_answer_from_another_prometheus_changes_nothing():
    plant = Plant()
    plant.run(1200, 30, **CHAT)
    old = plant.samples
    plant.run(15, 30, **CHAT)
    before = plant.state.history.pods
    plant.samples = old
    plant.control()
    assert plant.state.history.pods == before


KEYS = [
    metric.key(*labels)
    for metric in SIGNALS.values()
    for labels in product(*metric.labels.values())
    if metric is not metrics.MISSES
]
FIGURES = st.one_of(st.floats(0, 1e12), st.integers(0, 300).map(float))
SAMPLES = st.tuples(st.sampled_from(Role), st.fixed_dictionaries(dict.fromkeys(KEYS, FIGURES)), st.booleans())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(SAMPLES, max_size=3), max_size=6))
def test_any_observations_leave_both_pools_within_their_bounds(rounds):
    spec, state, sizes = service(prefill={"minReplicas": 2}).spec, ScalerState(), dict.fromkeys(POOLS, 9)
    for now, drawn in enumerate(rounds):
        broken = {metrics.REQUESTS.key(): float("nan")}
        samples = tuple(Sample(role, role, "r", now * 15, v | broken if bad else v) for role, v, bad in drawn)
        observation = Observation(Reading(samples), sizes, {role: frozenset([role]) for role in Role})
        decision, state = decide(state, observation, spec, now * 15)
        sizes = {role: decision.pools[role].replicas for role in POOLS}
        assert 2 <= sizes[Role.PREFILL] <= 4
        assert 1 <= sizes[Role.DECODE] <= 4
