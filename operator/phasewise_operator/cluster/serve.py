"""The operator process. kopf watches; its handlers only wake our own loops."""

import asyncio
import logging
from typing import Any

import aiohttp
import kopf
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from phasewise_operator.advice import AdviceExporter
from phasewise_operator.cluster.api import CHILD_KINDS, Kube, KubeError
from phasewise_operator.cluster.reconciler import Reconciler
from phasewise_operator.cluster.supervisor import Supervisor
from phasewise_operator.manifests.metadata import SERVICE, Manifest, label
from phasewise_operator.manifests.pods import Images
from phasewise_operator.signals.prometheus import PrometheusSource
from phasewise_operator.spec import GROUP, KIND, PLURAL, VERSION
from phasewise_wire.process import admin_app, listening
from phasewise_wire.roles import StartupError


async def run_operator(source: PrometheusSource, images: Images, host: str, probe_port: int) -> None:
    """It logs in with its service account alone, so it can never act on a developer's current context."""
    configuration = Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException as error:
        raise StartupError(
            f"the operator runs only in a pod: {error} For a laptop, use `phasewise up`."
        ) from None
    logging.getLogger("kopf").setLevel(logging.WARNING)

    async with ApiClient(configuration) as client, aiohttp.ClientSession() as http:
        try:  # kopf looks for the CRD only once
            await Kube(client, "default").find(KIND, SERVICE)
        except (KubeError, OSError) as error:
            raise StartupError(f"cannot list {PLURAL}.{GROUP}. Is the CRD installed? {error}") from None
        supervisor = Supervisor(
            lambda body: Reconciler(body, Kube(client, body["metadata"]["namespace"]), source, http, images)
        )
        polling = asyncio.create_task(source.run(supervisor.metrics_changed))
        watching = asyncio.Event()
        probes = admin_app(
            AdviceExporter(supervisor.statuses),
            lambda: supervisor.healthy and not polling.done(),
            watching.is_set,
        )
        try:
            async with listening(probes, host, probe_port):
                await kopf.operator(
                    registry=_handlers(supervisor),
                    settings=_settings(),
                    clusterwide=True,
                    standalone=True,
                    ready_flag=watching,
                )
        finally:
            polling.cancel()
            await supervisor.close()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # or it would need to list every namespace and CRD
    settings.watching.server_timeout = 240  # without these, a watch can go silent for good
    settings.watching.client_timeout = 270
    settings.watching.connect_timeout = 15
    settings.networking.request_timeout = 30
    for version, plural in CHILD_KINDS.values():
        settings.watching.label_selectors[version, plural] = SERVICE
    return settings


def _handlers(supervisor: Supervisor) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_with_service_account)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_service(event: kopf.RawEvent, **_: Any) -> None:
        supervisor.service_changed(dict(event["object"]), deleted=event["type"] == "DELETED")

    async def on_child(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        child: Manifest = dict(event["object"])
        supervisor.child_changed(child["metadata"]["namespace"], label(child, SERVICE), param)

    for kind, (version, plural) in CHILD_KINDS.items():
        kopf.on.event(version, plural, id=plural, param=kind, registry=registry)(on_child)
    return registry
