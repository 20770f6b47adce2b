"""Local mode's control loop."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import click

from phasewise_cli.local import prepare
from phasewise_cli.local.child import HOST, free_ports
from phasewise_cli.local.pools import LocalPools
from phasewise_cli.local.state_dir import SERVICE, STATUS, StateDir, annotations, read
from phasewise_operator.advice import AdviceExporter
from phasewise_operator.events import notices
from phasewise_operator.overrides import read_overrides
from phasewise_operator.scaler import record
from phasewise_operator.scaler.observation import Observation, Reading
from phasewise_operator.scaler.step import decide
from phasewise_operator.signals.prometheus import PrometheusSource
from phasewise_operator.signals.scrape import scrape, with_routers
from phasewise_operator.spec import InferenceService
from phasewise_operator.status import Problem, Progress, Status, build_status, is_serving
from phasewise_wire.process import admin_app, listening, stop_signal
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
        (self._metrics_port,) = free_ports(1, {port})
        self._pools = LocalPools(service, setup, state, port, self._metrics_port)
        self._sizes = service.spec.first_sizes
        saved = state.path / record.RECORD_FILE
        is_ours = saved.is_file() and read(state.path, SERVICE).get("metadata") == {"name": service.name}
        self._scaler = record.load(saved.read_bytes() if is_ours else None, str(saved))
        self._recorder = record.Recorder()
        state.write(
            SERVICE,
            service.model_dump(mode="json", exclude_none=True, exclude={"status", "metadata"})
            | {"metadata": {"name": service.name}},
        )
        self._status = Status()

    async def run(self) -> None:
        stop = stop_signal()
        polling = asyncio.create_task(self._source.run()) if self._source else None
        advice = AdviceExporter(
            lambda: [(self._service.metadata.namespace, self._service.name, self._status)]
        )
        admin = admin_app(advice, lambda: True, lambda: True)
        try:
            async with aiohttp.ClientSession() as http, listening(admin, HOST, self._metrics_port):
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
        namespace, name, children = self._service.metadata.namespace, self._service.name, self._pools.children
        if self._source:
            routers = [child.metrics_address for child in children if child.role is Role.ROUTER]
            reading = await with_routers(
                self._source.reading(namespace, name), http, routers, f"{namespace}/{name}"
            )
        else:
            reading = await scrape(http, [child.metrics_address for child in children], f"{namespace}/{name}")
        before = self._status
        self._decide(reading, self._pools.problems)
        self._pools.resize(self._sizes)
        for notice in notices(before, self._status):
            _say(f"Ready at {self._url}" if notice.reason == "RolledOut" else notice.message)

    def _decide(self, reading: Reading, problems: dict[str, Problem]) -> None:
        now, ready = time.time(), {role: self._pools.ready(role) for role in Role}
        observation = Observation(
            reading,
            self._sizes,
            ready,
            Counter(child.role for child in self._pools.children),
            self._pools.revision,
            overrides=read_overrides(
                (self._service.metadata.annotations or {}) | annotations(self._state.path)
            ),
        )
        decision, self._scaler = decide(self._scaler, observation, self._service.spec, now)
        self._sizes = {role: decision.pools[role].replicas for role in POOLS}
        self._recorder.update(self._scaler, decision, now)
        self._state.write(record.RECORD_FILE, self._recorder.text)
        counts, has_served = (
            {role: len(names) for role, names in ready.items()},
            bool(self._status.current_revision),
        )
        serving = bool(ready[Role.ROUTER]) and is_serving(self._service.spec, [counts], has_served)
        progress = Progress(
            url=self._url,
            ready=counts,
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
