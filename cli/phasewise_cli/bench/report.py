"""A summary in words and tables, which the terminal and the HTML page share."""

from phasewise_cli.bench.summary import LATENCIES, PERCENTILES, Summary
from phasewise_cli.columns import percent, printable, table, wrapped
from phasewise_cli.sheets.explain import stage_bars
from phasewise_operator.wording import duration, figure

_BAR = 24
_VERDICTS = {True: "met", False: "MISSED", None: ""}


def render(summary: Summary) -> str:
    lines = [title(summary), *wrapped(load_in_words(summary["settings"])), counts(summary)]
    lines += [f"  {count} x {error}" for error, count in summary["errors"].items()]
    if "sweep" in summary:
        most = max(level["throughput"]["outputTokensPerSecond"] for level in summary["sweep"]) or 1
        bars = [
            "#" * round(_BAR * each["throughput"]["outputTokensPerSecond"] / most)
            for each in summary["sweep"]
        ]
        rows = [[*row, bar] for row, bar in zip(sweep_rows(summary), ["", *bars], strict=True)]
        lines += ["", *table(rows, numbers=range(6))]
    else:
        lines += ["", *table(latency_rows(summary), numbers=range(1, 7))]
        lines += ["", *table(throughput_rows(summary), numbers=(1, 2))]
        if summary["stageSeconds"]:
            lines += ["", "A request's mean time in each stage", *stage_bars(summary["stageSeconds"])]
    if found := findings(summary):
        lines += ["", *(line for each in found for line in wrapped(each))]
    for warning in summary["warnings"]:
        lines += wrapped(warning, "Warning: ")
    return printable(lines)


def title(summary: Summary) -> str:
    return f"Model {summary['model']}" + (
        f" (simulated: {summary['simulated']})" if summary["simulated"] else ""
    )


def load_in_words(settings: Summary) -> str:
    lengths = f"{settings['inputTokens']} tokens in and {settings['outputTokens']} out"
    if settings["trace"]:
        load = f"The trace {settings['trace']}" + (
            f", {settings['copies']} times over" if settings["copies"] > 1 else ""
        )
    elif settings["rate"]:
        load = f"{settings['rate']:g} requests a second, with {lengths}"
    else:
        load = f"{'Up to ' * settings['sweep']}{settings['concurrency']} at once, with {lengths}"
    shared = (
        f", of which {settings['sharedPrefix']} prompt tokens are shared" if settings["sharedPrefix"] else ""
    )
    return f"{load}{shared}, for {duration(settings['durationSeconds'])}{' each' * settings['sweep']}."


def counts(summary: Summary) -> str:
    warmup = f", after {summary['warmupRequests']} to warm up" if summary.get("warmupRequests") else ""
    return f"{summary['requests']} requests{warmup}; {summary['failed']} failed"


def latency_rows(summary: Summary) -> list[list[str]]:
    rows = [["", *(f"p{rank}" for rank in PERCENTILES), "Mean", "Target", "Within it", ""]]
    for name in LATENCIES:
        each = summary[name]
        keys = *(f"p{rank}Seconds" for rank in PERCENTILES), "meanSeconds", "targetSeconds"
        share = "-" if each["attainment"] is None else percent(each["attainment"])
        rows.append([name.upper(), *(_time(each[key]) for key in keys), share, _VERDICTS[each["met"]]])
    return rows


def throughput_rows(summary: Summary) -> list[list[str]]:
    rates = {name: _rate(rate) for name, rate in summary["throughput"].items()}
    cached = (
        f"{summary['cachedTokens'] / summary['promptTokens']:.0%} cached" if summary["cachedTokens"] else ""
    )
    return [
        ["", "System", "One user", ""],
        ["Prompt tokens/s", rates["promptTokensPerSecond"], rates["userPromptTokensPerSecond"], cached],
        ["Output tokens/s", rates["outputTokensPerSecond"], rates["userOutputTokensPerSecond"], ""],
        ["Requests/s", rates["requestsPerSecond"], "", ""],
    ]


def sweep_rows(summary: Summary) -> list[list[str]]:
    rows = [["At once", "Output tokens/s", "One user's", "ITL p95", "TTFT p95", "Failed", "SLO"]]
    for level in summary["sweep"]:
        rates = [
            _rate(level["throughput"][key]) for key in ("outputTokensPerSecond", "userOutputTokensPerSecond")
        ]
        times = [_time(level[name]["p95Seconds"]) for name in ("itl", "ttft")]
        rows.append(
            [str(level["concurrency"]), *rates, *times, str(level["failed"]), _VERDICTS[level["sloMet"]]]
        )
    return rows


def findings(summary: Summary) -> list[str]:
    told, rank = [], f"p{summary['settings']['percentile']:g}"
    if summary.get("attainment") is not None:
        verdict = "met" if summary["sloMet"] else "missed"
        told.append(
            f"{percent(summary['attainment'])} of requests were inside every target. At {rank}, the"
            f" SLO is {verdict}."
        )
    if "sweep" in summary and summary["sloMet"] is not None:
        best = summary["bestConcurrency"]
        told.append(
            f"The most output within the SLO at {rank} is with {best} at once."
            if best
            else f"No level meets the SLO at {rank}."
        )
    if check := summary["check"]:
        told.append(f"Known answers: {check['asked'] - len(check['failures'])} of {check['asked']} right.")
        told += [f"WRONG: {each}" for each in check["failures"]]
    return told


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _rate(rate: float | None) -> str:
    return "-" if rate is None else figure(rate)
