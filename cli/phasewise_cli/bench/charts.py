"""Draws the batching curve of a sweep, and the latencies of a run."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phasewise_cli.bench.run import Run
from phasewise_cli.bench.summary import LATENCIES, Summary

_GOOD, _BAD, _MUTED = "#1f6feb", "#c93c37", "#8c959f"
_NAMES = {"ttft": "TTFT", "itl": "ITL", "e2e": "End to end"}
_MOST_POINTS = 1000


def draw(summary: Summary, runs: list[Run]) -> Figure:
    return _batching_curve(summary) if "sweep" in summary else _latencies(summary, runs[0])


def _batching_curve(summary: Summary) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = _plain(figure.subplots())
    levels = [level for level in summary["sweep"] if level["itl"]["p95Seconds"]]
    points = [
        (1000 * each["itl"]["p95Seconds"], each["throughput"]["outputTokensPerSecond"]) for each in levels
    ]
    axes.plot([x for x, _ in points], [y for _, y in points], color=_MUTED, zorder=1)
    kinds = (
        (True, "Meets the SLO", "o", _GOOD),
        (False, "Misses it", "X", _BAD),
        (None, "Measured", "o", _GOOD),
    )
    for verdict, label, marker, colour in kinds:
        if own := [point for point, level in zip(points, levels, strict=True) if level["sloMet"] is verdict]:
            axes.scatter(
                [x for x, _ in own], [y for _, y in own], 45, colour, marker=marker, label=label, zorder=2
            )
    top = max((y for _, y in points), default=1)
    labelled = -top
    for point, level in zip(points, levels, strict=True):
        is_best = level["concurrency"] == summary["bestConcurrency"]
        if is_best or level is levels[-1] or abs(point[1] - labelled) > 0.035 * top:
            text, labelled = f"{level['concurrency']}{' at once' * is_best}", point[1]
            weight = "bold" if is_best else "normal"
            axes.annotate(text, point, (-7, 4), textcoords="offset points", ha="right", weight=weight)
    if target := summary["settings"]["targets"]["itl"]:
        axes.axvline(
            1000 * target, color=_BAD, linestyle="--", linewidth=1, label=f"ITL target, {1000 * target:g} ms"
        )
    axes.set(
        xlabel="ITL at p95 (ms)",
        ylabel="Output tokens a second, for the system",
        xlim=(0, None),
        ylim=(0, 1.1 * top),
    )
    axes.set_title(
        "Throughput against ITL, by requests at once" + " (simulated workers)" * bool(summary["simulated"])
    )
    if points:
        axes.legend(loc="lower right", frameon=False)
    return figure


def _latencies(summary: Summary, run: Run) -> Figure:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    good = sorted((each for each in run.results if not each.error), key=lambda each: each.arrival.at)
    for name, (spread, course) in zip(LATENCIES, figure.subplots(2, 3, squeeze=False).T, strict=True):
        timed = [(each.arrival.at, value) for each in good if (value := getattr(each, name)) is not None]
        unit, scale = ("s", 1) if (summary[name]["p99Seconds"] or 0) > 2 else ("ms", 1000)
        ordered = sorted(scale * value for at, value in timed if at >= run.warmup_s)
        ranks = sorted({*range(0, len(ordered), 1 + len(ordered) // _MOST_POINTS), *range(len(ordered))[-1:]})
        shares = [100 * (rank + 1) / len(ordered) for rank in ranks]
        _plain(spread).step([ordered[rank] for rank in ranks], shares, where="post", color=_GOOD)
        shown = timed[:: 1 + len(timed) // _MOST_POINTS]
        _plain(course).scatter(
            [at for at, _ in shown], [scale * value for _, value in shown], 6, _GOOD, linewidths=0
        )
        if target := summary[name]["targetSeconds"]:
            spread.axvline(scale * target, color=_BAD, linestyle="--", linewidth=1, label="Target")
            course.axhline(scale * target, color=_BAD, linestyle="--", linewidth=1)
        if run.warmup_s:
            course.axvspan(0, run.warmup_s, color="0.92", zorder=0, label="Warm-up")
        spread.set(
            xlabel=f"{_NAMES[name]} ({unit})", ylabel="Requests within it (%)", xlim=(0, None), ylim=(0, 102)
        )
        course.set(xlabel="Sent at (s)", ylabel=f"{_NAMES[name]} ({unit})", xlim=(0, None))
        course.set_ylim(0, 1.05 * course.get_ylim()[1])
    keys = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if keys:
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    return axes
