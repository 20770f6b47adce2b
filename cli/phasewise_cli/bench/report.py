"""Sums up a run."""

import math
from collections import Counter
from typing import Any

from phasewise_cli.bench.client import Result

_PERCENTILES = (50, 95, 99)
_TOLERATED_LAG_S = 0.1


def summarize(
    model: str, results: list[Result], warmup_s: float, ttft_s: float | None, itl_s: float | None
) -> dict[str, Any]:
    """Requests that were sent during the warm-up are left out. One that failed misses both targets."""
    measured = [result for result in results if result.arrival.at >= warmup_s]
    good = [result for result in measured if not result.error]
    failed = len(measured) - len(good)
    return {
        "model": model,
        "simulated": next((result.simulated for result in results if result.simulated), None),
        "warmupRequests": len(results) - len(measured),
        "requests": len(measured),
        "failed": failed,
        "errors": dict(Counter(result.error for result in measured if result.error).most_common(5)),
        "promptTokens": sum(result.arrival.input_tokens for result in good),
        "outputTokens": sum(result.output_tokens for result in good),
        "ttft": _latency([result.ttft for result in good], failed, ttft_s),
        "itl": _latency([result.itl for result in good], failed, itl_s),
        "e2e": _latency([result.e2e for result in good], failed, None),
        "generatorLagSeconds": _percentile(sorted(result.lag for result in measured), 99),
    }


def render(summary: dict[str, Any]) -> str:
    lines = [
        f"Model {summary['model']}"
        + (f" (simulated: {summary['simulated']})" if summary["simulated"] else "")
    ]
    warmup = f", after {summary['warmupRequests']} to warm up" if summary["warmupRequests"] else ""
    lines.append(f"{summary['requests']} requests{warmup}; {summary['failed']} failed")
    lines += [f"  {count} x {error}" for error, count in summary["errors"].items()]
    lines.append(" " * 4 + "".join(f"p{rank}".rjust(12) for rank in _PERCENTILES))
    for name in ("ttft", "itl", "e2e"):
        figures = summary[name]
        row = f"{name.upper():4}" + "".join(
            _ms(figures[f"p{rank}Seconds"]).rjust(12) for rank in _PERCENTILES
        )
        if figures["attainment"] is not None:
            row += f"   {figures['attainment']:.1%} within {_ms(figures['targetSeconds'])}"
        lines.append(row)
    if (summary["generatorLagSeconds"] or 0) > _TOLERATED_LAG_S:
        lines.append(
            f"Warning: the generator sent requests up to {_ms(summary['generatorLagSeconds'])} late."
        )
    return "\n".join(lines)


def _latency(values: list[float | None], failed: int, target: float | None) -> dict[str, float | None]:
    ordered = sorted(value for value in values if value is not None)
    attainment = None
    if target is not None and (ordered or failed):
        attainment = sum(value <= target for value in ordered) / (len(ordered) + failed)
    percentiles = {f"p{rank}Seconds": _percentile(ordered, rank) for rank in _PERCENTILES}
    return {**percentiles, "targetSeconds": target, "attainment": attainment}


def _percentile(ordered: list[float], rank: int) -> float | None:
    return ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"
