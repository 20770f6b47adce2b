"""A worker's metrics."""

from collections.abc import Collection
from functools import partial

from phasewise_engine.scheduler import Chunk, Request, Scheduler
from phasewise_wire import metrics
from phasewise_wire.exporter import Exporter
from phasewise_wire.roles import Role


class WorkerMeters:
    def __init__(self, exporter: Exporter, scheduler: Scheduler, requests: Collection[Request]) -> None:
        self.prompt_tokens = exporter.counter(metrics.PROMPT_TOKENS)
        self.kv_bytes = exporter.counter(metrics.KV_BYTES)
        self.kv_failures = exporter.counter(metrics.KV_FAILURES)
        self.holds_expired = exporter.counter(metrics.HOLDS_EXPIRED)
        self._scheduler, self._limits, self._planned_at = scheduler, list[str](), 0.0
        self._preemptions = exporter.counter(metrics.PREEMPTIONS)
        self._full = exporter.counter(metrics.FULL_SECONDS)
        self._steps = exporter.counter(metrics.STEPS)
        self._seconds = exporter.counter(metrics.STEP_SECONDS)
        self._tokens = exporter.counter(metrics.STEP_TOKENS)
        self._context = exporter.counter(metrics.STEP_CONTEXT)

        exporter.gauge(metrics.MAX_BATCH).set(scheduler.max_batch_size)
        exporter.gauge(metrics.MAX_BATCH_TOKENS).set(scheduler.max_batch_tokens)
        exporter.gauge(metrics.KV_CAPACITY).set(scheduler.pool.total * scheduler.block_tokens)
        blocks = exporter.gauge(metrics.KV_BLOCKS)
        for state in metrics.KV_BLOCKS.labels["state"]:
            blocks.labels(state).set_function(partial(getattr, scheduler.pool, state))
        counts = exporter.gauge(metrics.WORKER_REQUESTS)
        for state in metrics.WORKER_REQUESTS.labels["state"]:
            counts.labels(state).set_function(partial(_count, requests, state))

    def planned(self, preempted: int, now: float) -> None:
        """The limits that one plan meets hold until the next."""
        self._preemptions.inc(preempted)
        for limit in self._limits:
            self._full.labels(limit).inc(now - self._planned_at)
        scheduler = self._scheduler
        is_batch_full = len(scheduler.active) >= scheduler.max_batch_size
        self._limits, self._planned_at = ["kv"] * scheduler.lacks_blocks + ["batch"] * is_batch_full, now

    def step(self, chunks: list[Chunk], seconds: float) -> None:
        tokens = sum(chunk.size for chunk in chunks)
        prompt_tokens = sum(chunk.prompt_tokens for chunk in chunks)
        phase = Role.PREFILL if any(chunk.is_prefill for chunk in chunks) else Role.DECODE
        self._steps.labels(phase).inc()
        self._seconds.labels(phase).inc(seconds)
        self._tokens.labels(phase).inc(tokens)
        self._context.labels(phase).inc(sum(chunk.end for chunk in chunks))
        self.prompt_tokens.labels("computed").inc(prompt_tokens)


def _count(requests: Collection[Request], state: str) -> int:
    return sum(request.state == state for request in requests)
