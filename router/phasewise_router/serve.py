"""A router process."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from phasewise_router.api import Api
from phasewise_router.fleet import Fleet
from phasewise_router.meters import RouterMeters
from phasewise_router.pools import PoolEngine, QueueLimits
from phasewise_wire.exporter import Exporter
from phasewise_wire.process import admin_app, listening, stop_signal
from phasewise_wire.roles import POOLS, Identity, StartupError
from phasewise_wire.settings import RouterSettings

log = logging.getLogger(__name__)

_RELOAD_S = 0.25


class SettingsFile:
    """The settings on disk. A broken edit leaves the last good ones in force."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.current = self._read()

    async def follow(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(_RELOAD_S)
            try:
                self.current, complaint = self._read(), ""
            except StartupError as error:
                if str(error) != complaint:
                    log.error("%s", complaint := str(error))

    def _read(self) -> RouterSettings:
        try:
            return RouterSettings.model_validate_json(self._path.read_bytes())
        except (OSError, ValidationError) as error:
            raise StartupError(f"cannot read the router's settings in {self._path}: {error}") from None


@asynccontextmanager
async def routing(
    service: str, settings: Callable[[], RouterSettings], exporter: Exporter, limits: QueueLimits
) -> AsyncIterator[Api]:
    """The API, with links to the workers kept up behind it."""
    meters, fleet = RouterMeters(exporter, settings), Fleet(service, settings, limits.policy)
    engine = PoolEngine(fleet, meters, limits, settings)
    for role in POOLS:
        meters.queued.labels(role).set_function(partial(engine.queued, role))
        meters.workers.labels(role).set_function(partial(fleet.workers, role))
    async with asyncio.TaskGroup() as tasks:
        discovery = tasks.create_task(fleet.run())
        yield Api(engine, meters, settings)
        discovery.cancel()


async def run_router(
    identity: Identity,
    settings_path: Path,
    limits: QueueLimits,
    host: str,
    port: int,
    metrics_port: int,
    drain_delay: float,
    drain_timeout: float,
) -> None:
    stop = stop_signal()
    settings = SettingsFile(settings_path)
    exporter = Exporter(identity)
    following = asyncio.create_task(settings.follow())
    async with (
        routing(identity.full_service, lambda: settings.current, exporter, limits) as api,
        listening(admin_app(exporter, lambda: True, api.ready), host, metrics_port),
        listening(api.app(), host, port, handler_cancellation=True, shutdown_timeout=drain_timeout),
    ):
        log.info("serving %s on port %d", settings.current.model_name, port)
        await stop.wait()
        api.draining = True
        await asyncio.sleep(drain_delay)  # until the Service has stopped sending connections here
    following.cancel()
