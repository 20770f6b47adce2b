"""Local mode's control loop."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import click

from phasewise_cli.local import prepare
from phasewise_cli.local.child import HOST
from phasewise_cli.local.pools import LocalPools
from phasewise_cli.local.state_dir import STATUS, StateDir
from phasewise_operator.events import notices
from phasewise_operator.scaler.observation import Observation, Reading
from phasewise_operator.scaler.step import ScalerState, decide
from phasewise_operator.signals.prometheus import PrometheusSource
from phasewise_operator.signals.scrape import scrape
from phasewise_operator.spec import InferenceService
from phasewise_operator.status import Problem, Progress, Status, build_status
from phasewise_wire.process import stop_signal
from phasewise_wire.roles import POOLS, Role

_PASS_S = 1.0
_STARTING_PASS_S = 0.2


def run_locally(service: InferenceService, port: int, state_dir: Path, prometheus_url: str | None) -> None:
    source = PrometheusSource(prometheus_url, {}) if prometheus_url else None
    state = StateDir(state_dir)
    prepare.check_port(port)
    gpus = prepare.present_gpus()
    for notice in prepare.notices(service.spec, gpus):
        click.echo(notice)
    setup = prepare.prepare(service.spec, gpus)
    click.echo(f"Starting {service.model_name}. Status and logs are in {state_dir}.")
    asyncio.run(_Loop(service, setup, state, port, source).run())


class _Loop:
    def __init__(
        self,
        service: InferenceService,
        setup: prepare.Setup,
        state: StateDir,
        port: int,
        source: PrometheusSource | None,
    ) -> None:
        self._service, self._commit, self._state, self._source = service, setup.commit, state, source
        self._url = f"http://{HOST}:{port}/v1"
        self._pools = LocalPools(service, setup, state, port)
        self._sizes = {role: service.spec.pool(role).min_replicas for role in POOLS}
        self._scaler = ScalerState()
        self._status = Status()

    async def run(self) -> None:
        stop = stop_signal()
        polling = asyncio.create_task(self._source.run()) if self._source else None
        try:
            async with aiohttp.ClientSession() as http:
                while not stop.is_set():
                    await self._pass(http)
                    with suppress(TimeoutError):
                        pause = _PASS_S if self._pools.ready(Role.ROUTER) else _STARTING_PASS_S
                        await asyncio.wait_for(stop.wait(), pause)
        finally:
            if polling:
                polling.cancel()
            await self._pools.stop()
            self._decide(Reading(), {"all": Problem("Stopped", "Local mode has stopped.")})

    async def _pass(self, http: aiohttp.ClientSession) -> None:
        for news in self._pools.bury():
            _say(news)
        await self._pools.probe(http)
        metadata = self._service.metadata
        if self._source:
            reading = self._source.reading(metadata.namespace, metadata.name)
        else:
            addresses = [child.metrics_address for child in self._pools.children]
            reading = await scrape(http, addresses, f"{metadata.namespace}/{metadata.name}")
        before = self._status
        self._decide(reading, self._pools.problems)
        self._pools.resize(self._sizes)
        for notice in notices(before, self._status):
            _say(f"Ready at {self._url}" if notice.reason == "RolledOut" else notice.message)

    def _decide(self, reading: Reading, problems: dict[str, Problem]) -> None:
        now, ready = time.time(), {role: self._pools.ready(role) for role in Role}
        observation = Observation(reading, self._sizes, ready)
        decision, self._scaler = decide(self._scaler, observation, self._service.spec, now)
        self._sizes = {role: decision.pools[role].replicas for role in POOLS}
        serving = all(ready.values())
        progress = Progress(
            url=self._url,
            ready={role: len(names) for role, names in ready.items()},
            serving=serving,
            current_revision=self._pools.revision if serving else self._status.current_revision,
            target_revision=self._pools.revision,
            model_commit=self._commit,
            problems=problems,
        )
        self._status = build_status(self._service, progress, decision, self._status, now)
        self._state.write(STATUS, self._status.model_dump(exclude_none=True))


def _say(message: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {message}")
