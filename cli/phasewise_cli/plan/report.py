"""A plan as text."""

from phasewise_cli.columns import table, wrapped
from phasewise_cli.plan.budget import Plan
from phasewise_operator.wording import duration, figure

_LIMITS = {"batch": "--batch", "kv": "KV memory", "itl": "the ITL target"}
_VERDICTS = {True: "ok", False: "FAILS", None: "unknown"}


def render(plan: Plan) -> str:
    given = plan["inputs"]
    cached = f", {given['cachedTokens']:,} of them cached," if given["cachedTokens"] else ""
    rate = f", at {given['rate']:g} requests a second" if given["rate"] else ""
    profile = f", on the simulated profile {given['profile']}" if given["profile"] else ""
    lines = wrapped(
        f"An estimate for {given['inputTokens']:,} tokens in{cached} and {given['outputTokens']:,}"
        f" out{rate}{profile}."
    )
    lines += ["", *table(_budget_rows(plan), numbers=(1, 2, 3)), ""]
    lines += wrapped(
        "Doubling a speed changes only its own phase: prefill's shortens TTFT and leaves ITL, and"
        " decode's shortens ITL and leaves TTFT."
    )
    lines += ["", *_sizes(plan), ""]
    for check in plan["checks"]:
        lines += wrapped(check["message"], f"{check['name']:10}{_VERDICTS[check['ok']]:10}")
    return "\n".join(lines)


def _budget_rows(plan: Plan) -> list[list[str]]:
    cases = plan, *plan["doubled"].values()
    rows = [["Latency budget", "As given", "Prefill 2x as fast", "Decode 2x as fast"]]
    rows += [
        [f"  {name}", *(duration(each["stageSeconds"][name]) for each in cases)]
        for name in plan["stageSeconds"]
    ]
    for title, key in (("TTFT", "ttftSeconds"), ("ITL", "itlSeconds"), ("End to end", "e2eSeconds")):
        rows.append([title, *("-" if each[key] is None else duration(each[key]) for each in cases)])
    return rows


def _sizes(plan: Plan) -> list[str]:
    if not plan["pools"]:
        return ["For the pools' sizes, give --rate."]
    prefill, decode = plan["pools"].values()
    rank = f"{plan['inputs']['percentile']:g}%"
    reasons = {
        "prefill": f"{rank} of prompts wait at most {duration(prefill['allowedWaitSeconds'])}",
        "decode": (
            f"batches average {figure(decode['meanBatch'])}, and {_LIMITS[decode['batchLimit']]} allows"
            f" {decode['largestBatch']}"
        ),
    }
    rows = [["First size", "Replicas", "Demand", ""]]
    rows += [
        [f"  {role}", f"{pool['replicas']:,}", f"{pool['demand']:,.2f}", reasons[role]]
        for role, pool in plan["pools"].items()
    ]
    return table(rows, numbers=(1, 2))
