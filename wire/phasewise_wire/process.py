"""What every long-running process needs: an HTTP listener, probes, metrics and a stop signal."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from aiohttp import web

from phasewise_wire.roles import StartupError


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def probe(path: str, passes: Callable[[], bool]) -> web.RouteDef:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if passes() else web.Response(status=503, text="not ok\n")

    return web.get(path, answer)


class Metrics(Protocol):
    def render(self) -> bytes: ...


def admin_app(exporter: Metrics, healthy: Callable[[], bool], ready: Callable[[], bool]) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exporter.render(), headers={"Content-Type": "text/plain; version=0.0.4"})

    app = web.Application()
    app.add_routes([probe("/healthz", healthy), probe("/readyz", ready), web.get("/metrics", metrics)])
    return app


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int, **options: Any) -> AsyncIterator[int]:
    """Serve `app`, and give its port. An empty host means every interface."""
    runner = web.AppRunner(app, access_log=None, **options)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, backlog=2048).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise StartupError(f"cannot listen on {host}:{port}: {cause}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
