import asyncio
import json
import sys

import pytest

from phasewise_cli.bench import client, report, workload
from phasewise_cli.traces import Arrival
from phasewise_wire import metrics
from tests.support.stack import stack
from tests.support.waiting import eventually


async def bench(*flags):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "phasewise_cli", "bench", *flags, **pipes
    )
    return (await process.communicate())[0].decode(), process.returncode


async def test_a_trace_is_replayed_with_a_prompt_of_its_own_for_each_copy(tmp_path):
    (tmp_path / "t.csv").write_text("time,input,output\n0,100,5\n1.1,200,1\n1.2,300,9\n50,1,1\n")
    async with stack() as running:
        flags = [f"--url={running.url}", f"--trace={tmp_path / 't.csv'}", "--copies=4", "--duration=2s"]
        output, status = await bench(*flags, "--warmup=1s", "--ttft=1h", "--itl=0.001ms", "--json")
        assert running.metric(metrics.ARRIVED_TOKENS) == 4 * 600
        assert running.prefill[0].metric(metrics.PROMPT_TOKENS, source="cached") == 0
    summary = json.loads(output)
    assert (status, summary["warmupRequests"], summary["requests"], summary["outputTokens"]) == (0, 4, 8, 40)
    assert (summary["ttft"]["attainment"], summary["itl"]["attainment"]) == (1, 0)
    assert summary["simulated"].startswith("h200")


async def test_the_loop_is_open_so_a_stalled_server_does_not_slow_the_load():
    async with stack() as running:
        go = running.prefill[0].pause()
        load = asyncio.create_task(
            client.run_load(running.url, None, [Arrival(n / 100, 20, 2) for n in range(30)])
        )
        await eventually(lambda: running.metric(metrics.REQUESTS) == 30)
        go.set()
        assert not any(result.error for result in (await load)[1])


async def test_failures_are_named_and_set_the_exit_status():
    async with stack() as running:
        output, status = await bench(
            f"--url={running.url}", "--rate=5", "--duration=0.1", "--input-tokens=99999"
        )
        assert (status, "maximum context length" in output) == (1, True)
        output, status = await bench(f"--url={running.url}", "--rate=5", "--model=other")
        assert (status, "serves: m" in output) == (1, True)
    output, status = await bench(f"--url={running.url}", "--rate=5")
    assert (status, output.startswith("Error: no OpenAI endpoint answers")) == (1, True)


def test_a_failed_request_misses_both_targets_and_itl_is_a_mean_over_tokens():
    arrival = Arrival(0, 1, 11)
    results = [
        client.Result(arrival, ttft=1, e2e=2, output_tokens=11),
        client.Result(arrival, lag=0.5, error="HTTP 429"),
    ]
    summary = report.summarize("m", results, 0, ttft_s=1, itl_s=0.1)
    assert (summary["ttft"]["attainment"], summary["itl"]["attainment"], summary["itl"]["p99Seconds"]) == (
        0.5,
        0.5,
        0.1,
    )
    assert "1 x HTTP 429" in report.render(summary)
    assert "500.0 ms late" in report.render(summary)


def test_random_arrivals_have_the_asked_rate():
    assert len(workload.poisson(20, 500, 1, 1, seed=0)) == pytest.approx(10_000, rel=0.03)
