"""The HTTP routes that clients use."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from phasewise_router.engine import Delta, Engine
from phasewise_router.errors import ApiError
from phasewise_router.meters import RouterMeters
from phasewise_router.parsing import Generation, parse_request
from phasewise_router.replies import DONE, Reply, event
from phasewise_router.timing import Record
from phasewise_wire.metrics import Outcome
from phasewise_wire.process import probe
from phasewise_wire.settings import RouterSettings

MAX_BODY_BYTES = 8 << 20
_BODY_TIMEOUT_S = 60.0


class Api:
    def __init__(self, engine: Engine, meters: RouterMeters, settings: Callable[[], RouterSettings]) -> None:
        self.draining = False
        self._engine, self._meters, self._settings = engine, meters, settings
        self._started = int(time.time())

    def ready(self) -> bool:
        return self._engine.ready and not self.draining

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._complete, name="chat"),
                web.post("/v1/completions", self._complete),
                web.get("/v1/models", self._models),
                probe("/healthz", lambda: True),
                probe("/readyz", self.ready),
            ]
        )
        return app

    async def _models(self, _: web.Request) -> web.Response:
        name = self._settings().model_name
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "phasewise"}
        return _json({"object": "list", "data": [model]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        record, outcome = Record(time.monotonic()), Outcome.FAILED
        model_name = self._settings().model_name
        try:
            request = parse_request(await _read_body(http), http.match_info.route.name == "chat", model_name)
            async with aclosing(self._engine.generate(request, record)) as deltas:
                first = await anext(deltas)
                reply = Reply(request, record, model_name)
                headers = {"X-Phasewise-Simulated": record.simulated} if record.simulated else {}
                if request.stream:
                    stream = web.StreamResponse(headers=headers)
                    outcome = await _stream(http, stream, request, reply, first, deltas)
                    return stream
                parts = [first, *[delta async for delta in deltas]]
                outcome = Outcome.COMPLETED
                answer = Delta("".join(part.text for part in parts), parts[-1].finish_reason)
                return _json(reply.whole(answer), headers=headers)
        except ApiError as error:
            outcome = error.outcome
            raise
        except (asyncio.CancelledError, ConnectionError):
            outcome = Outcome.COMPLETED if record.answer_tokens else Outcome.ABANDONED
            raise
        finally:
            self._meters.ended(record, outcome, time.monotonic())


async def _read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.") from None
    except web.RequestPayloadError as error:
        raise ApiError(400, f"The body cannot be read: {error}") from None
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {_BODY_TIMEOUT_S:g} s.") from None


async def _stream(
    http: web.Request,
    stream: web.StreamResponse,
    request: Generation,
    reply: Reply,
    first: Delta,
    deltas: AsyncIterator[Delta],
) -> Outcome:
    stream.headers.update(
        {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )
    await stream.prepare(http)
    await stream.write(event(reply.chunk(first)))
    try:
        async for delta in deltas:
            await stream.write(event(reply.chunk(delta)))
        outcome, end = Outcome.COMPLETED, event(reply.usage_chunk()) if request.include_usage else b""
    except ApiError as error:
        outcome, end = error.outcome, event(error.body())
    with suppress(ConnectionError):
        await stream.write_eof(end + DONE)
    return outcome


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        failure = error
    except web.HTTPClientError as error:
        failure = ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
    except ConnectionError:
        failure = ApiError(499, "The client closed the connection.")
    headers = {"Retry-After": "1"} if failure.outcome is Outcome.REFUSED else {}
    return _json(failure.body(), failure.status, headers)


def _json(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=orjson.dumps(body), status=status, headers=headers, content_type="application/json"
    )
