"""The router's metrics. Misses are counted against the exact target, not read off a histogram."""

from collections.abc import Callable

from phasewise_router.timing import Record, Verdict, judge_itl, judge_ttft, stage_seconds
from phasewise_wire import metrics
from phasewise_wire.exporter import Exporter
from phasewise_wire.metrics import Outcome, Slo, Stage
from phasewise_wire.settings import RouterSettings


class RouterMeters:
    def __init__(self, exporter: Exporter, settings: Callable[[], RouterSettings]) -> None:
        self.queued = exporter.gauge(metrics.QUEUED)
        self.workers = exporter.gauge(metrics.WORKERS)
        self.deferred = exporter.counter(metrics.DEFERRED)
        self.migrations = exporter.counter(metrics.MIGRATIONS)
        self._detours = exporter.counter(metrics.DETOURS)
        self._settings = settings
        self._requests = exporter.counter(metrics.REQUESTS)
        self._prompt_tokens = exporter.counter(metrics.ARRIVED_TOKENS)
        self._responses = exporter.counter(metrics.RESPONSES)
        self._output_tokens = exporter.counter(metrics.ANSWER_TOKENS)
        self._decoded = exporter.counter(metrics.DECODED_TOKENS)
        self._judged = exporter.counter(metrics.JUDGED)
        self._misses = exporter.counter(metrics.MISSES)
        self._ttft = exporter.histogram(metrics.TTFT)
        self._itl = exporter.histogram(metrics.ITL)
        self._gaps = exporter.light_histogram(metrics.TOKEN_GAP)
        self._e2e = exporter.histogram(metrics.E2E)
        self._stages = exporter.histogram(metrics.STAGE_TIME)

    def arrived(self, prompt_tokens: int) -> None:
        self._requests.inc()
        self._prompt_tokens.inc(prompt_tokens)

    def turned_away(self) -> None:
        """A connection was refused, and its request never read."""
        self._responses.labels(Outcome.REFUSED).inc()
        self._count(Slo.TTFT, Verdict(Stage.PREPARATION))

    def token(self, record: Record, now: float) -> None:
        """Time a token as it reaches the router, so that a slow reader is no miss."""
        if record.last_token is None:
            record.first_token = now
            self._ttft.observe(now - record.arrived)
            self._count(Slo.TTFT, judge_ttft(record, self._settings(), now, None))
            if record.detour:
                self._detours.labels(record.detour).inc()
        else:
            self._decoded.inc()
            self._gaps.observe(now - record.last_token)
        record.last_token = now
        record.output_tokens += 1

    def ended(self, record: Record, outcome: Outcome, now: float) -> None:
        self._responses.labels(outcome).inc()
        if outcome is Outcome.INVALID:
            return
        if record.first_token is None or record.last_token is None:
            self._count(Slo.TTFT, judge_ttft(record, self._settings(), now, outcome))
            return
        self._output_tokens.inc(record.output_tokens)
        self._count(Slo.ITL, judge_itl(record, self._settings(), now, outcome))
        if outcome is Outcome.COMPLETED:
            self._e2e.observe(record.last_token - record.arrived)
            if record.output_tokens > 1:
                self._itl.observe((record.last_token - record.first_token) / (record.output_tokens - 1))
            for stage, seconds in stage_seconds(record, record.last_token).items():
                self._stages.labels(stage).observe(seconds)

    def _count(self, slo: Slo, verdict: Verdict | None) -> None:
        if verdict:
            self._judged.labels(slo).inc()
            if verdict.missed_in:
                self._misses.labels(slo, verdict.missed_in).inc()
