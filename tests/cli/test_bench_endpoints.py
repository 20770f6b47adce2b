"""`phasewise bench` against a server that is not ours."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from phasewise_wire.process import listening
from tests.cli.test_bench import bench

NAME = "<script>alert(1)</script>"


@asynccontextmanager
async def strict_chat(lists_models=True, usage=True, finishes=True):
    """It has no /completions and no ignore_eos, counts two tokens for a word, and sends five in an event."""
    bodies = []

    async def models(_):
        return web.json_response({"data": [{"id": NAME}]})

    async def chat(request):
        body = await request.json()
        known = {"model", "messages", "stream", "max_completion_tokens", "max_tokens", "stream_options"}
        if unknown := body.keys() - known | body.keys() & {"max_tokens" if usage else "stream_options"}:
            return web.json_response({"error": {"message": f"unknown: {min(unknown)}"}}, status=400)
        bodies.append(body)
        tokens, reply = body.get("max_completion_tokens") or body["max_tokens"], web.StreamResponse()
        await reply.prepare(request)

        async def send(delta=None, finish=None, **rest):
            choices = [] if delta is None else [{"delta": delta, "finish_reason": finish}]
            await reply.write(f": ping\r\ndata:{json.dumps({'choices': choices, **rest})}\r\n\r\n".encode())

        await send({"role": "assistant", "content": ""})
        await asyncio.sleep(0.2)
        for _ in range(0, tokens, 5):
            await send({"content": "a b c d e"})
        if finishes or tokens == 2:
            await send({}, "length")
        if usage:
            prompt = 7 + 2 * len(body["messages"][0]["content"].split())
            await send(
                usage={"prompt_tokens": prompt, "completion_tokens": tokens, "prompt_tokens_details": None}
            )
        return reply

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), *[web.get("/v1/models", models)] * lists_models])
    async with listening(app, "127.0.0.1", 0) as port:
        yield f"http://user:hunter2@127.0.0.1:{port}/v1/chat/completions", bodies


LOAD = "--concurrency=2", "--duration=0.1", "--input-tokens=207", "--output-tokens=20"


async def test_it_finds_the_form_that_works_and_counts_tokens_not_events(tmp_path):
    async with strict_chat() as (url, bodies):
        output, status = await bench(
            f"--url={url}", *LOAD, "--shared-prefix=100", "--json", f"--report={tmp_path / 'r.html'}"
        )
    summary, page = json.loads(output), (tmp_path / "r.html").read_text()
    assert (status, summary["requests"], summary["promptTokens"], summary["outputTokens"]) == (0, 2, 414, 40)
    assert summary["ttft"]["p50Seconds"] >= 0.2  # the event with only the role is no token
    assert (summary["settings"]["api"], summary["settings"]["ignoreEos"]) == ("chat", False)
    first, second = (body["messages"][0]["content"].split() for body in bodies[-2:])
    assert (first[:50] == second[:50], first[50:] == second[50:]) == (True, False)
    assert ("&lt;script&gt;" in page, "<script" in page, "<svg" in page) == (True, False, True)
    assert "hunter2" not in output + page


async def test_with_no_list_of_models_and_no_usage_it_needs_the_name_and_counts_whole_answers():
    async with strict_chat(lists_models=False, usage=False) as (url, _):
        output, status = await bench(f"--url={url}", *LOAD)
        assert (status, "give --model" in output, "hunter2" in output) == (1, True, False)
        output, status = await bench(f"--url={url}", *LOAD, "--model=x", "--json")
        assert (status, json.loads(output)["outputTokens"]) == (0, 40)
        output, status = await bench(f"--url={url}", *LOAD, "--model=x", "--api=ids")
        assert (status, "as ids: HTTP 404" in output) == (1, True)


async def test_a_stream_that_breaks_off_is_a_failure():
    async with strict_chat(finishes=False) as (url, _):
        output, status = await bench(f"--url={url}", *LOAD)
    assert (status, "2 x the stream ended early" in output) == (1, True)


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://[", "ftp://x"])
async def test_a_bad_url_is_named(url):
    output, status = await bench(f"--url={url}", *LOAD)
    assert (status, output.startswith("Error: --url must begin")) == (1, True)
