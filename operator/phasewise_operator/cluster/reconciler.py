"""One pass over one InferenceService: observe, decide, write."""

import logging
import time
from dataclasses import replace

import aiohttp
from pydantic import ValidationError

from phasewise_operator.cluster.api import Kube, KubeError
from phasewise_operator.cluster.children import Children
from phasewise_operator.desired import Live, desired_state, occupied, ready_pods, replicas
from phasewise_operator.events import Notice, notices
from phasewise_operator.manifests import objects
from phasewise_operator.manifests.metadata import Manifest, reference
from phasewise_operator.manifests.pods import Images
from phasewise_operator.overrides import read_overrides, timestamp
from phasewise_operator.revision import StoredRevision
from phasewise_operator.scaler import record
from phasewise_operator.scaler.observation import Observation
from phasewise_operator.scaler.step import ScalerState, decide
from phasewise_operator.schema import describe_errors
from phasewise_operator.signals.prometheus import PrometheusSource
from phasewise_operator.signals.scrape import with_routers
from phasewise_operator.spec import InferenceService
from phasewise_operator.status import Problem, Status, build_status, stuck_status
from phasewise_wire.roles import METRICS_PORT, POOLS, Role
from phasewise_wire.rpc import join_address

log = logging.getLogger(__name__)

_REPEAT_AFTER_S = 120.0


class Reconciler:
    def __init__(
        self,
        body: Manifest,
        kube: Kube,
        source: PrometheusSource,
        http: aiohttp.ClientSession,
        images: Images,
    ) -> None:
        self.body = body  # the newest that the watch has seen
        self._name, self.uid = body["metadata"]["name"], body["metadata"]["uid"]
        self.children = Children(kube, self._name, self.uid)
        self._kube, self._source, self._http, self._images = kube, source, http, images
        self.status = Status.model_validate(body.get("status") or {})
        self._scaler: ScalerState | None = None
        self._recorder = record.Recorder()
        self._sizes: dict[Role, int] = {}
        self._revisions: dict[str, StoredRevision] = {}
        self._told: dict[Notice, float] = {}

    async def reconcile(self) -> None:
        body, now = self.body, time.time()
        try:
            service = InferenceService.model_validate(body)
        except ValidationError as invalid:
            problem = Problem("InvalidSpec", describe_errors(invalid))
            status = stuck_status(self.status, problem, body["metadata"]["generation"], now)
        else:
            status = await self._converge(service, now)
        if status != self.status:
            await self._kube.set_status(self._name, self.uid, status.model_dump(exclude_none=True))
            before, self.status = self.status, status
            for notice in notices(before, status):
                await self._tell(notice, now)

    async def _converge(self, service: InferenceService, now: float) -> Status:
        live = await self.children.live()
        observation = await self._observe(service, live)
        scaler = self._scaler or self._saved_state(service, live)
        decision, self._scaler = decide(scaler, observation, service.spec, now)
        self._recorder.update(self._scaler, decision, now)
        self._sizes = {role: decision.pools[role].replicas for role in POOLS}

        # What we remember comes first, so that a deleted copy is restored as it was.
        for manifest in live["ControllerRevision"]:
            if manifest["data"]["id"] not in self._revisions:
                self._revisions[manifest["data"]["id"]] = StoredRevision.model_validate(manifest["data"])
        current = self.status.current_revision
        desired = desired_state(service, live, self._revisions, current, self._sizes, self._images)
        self._revisions, progress = desired.revisions, desired.progress
        saved = objects.scaler_record(service, self._recorder.text)
        if problem := await self.children.sync([saved, *desired.objects]):
            progress = replace(progress, problems={"objects": problem, **progress.problems})
        return build_status(service, progress, decision, self.status, now)

    async def _observe(self, service: InferenceService, live: Live) -> Observation:
        namespace, ready = self._kube.namespace, {role: ready_pods(live, role) for role in Role}
        routers = [join_address(pod["status"].get("podIP", ""), METRICS_PORT) for pod in ready[Role.ROUTER]]
        reading = self._source.reading(namespace, self._name)
        return Observation(
            await with_routers(reading, self._http, routers, f"{namespace}/{self._name}"),
            {role: self._size(service, live, role) for role in POOLS},
            {role: frozenset(pod["metadata"]["name"] for pod in pods) for role, pods in ready.items()},
            {role: occupied(live, role) for role in POOLS},
            self.status.current_revision or "",
            len(replicas(live, Role.DECODE)) > 1,
            read_overrides(service.metadata.annotations or {}),
        )

    def _size(self, service: InferenceService, live: Live, role: Role) -> int:
        running = replicas(live, role)
        if service.spec.scaling.only_recommends and len(running) == 1:
            return running[0]  # so that `kubectl scale` is not undone
        if role in self._sizes:
            return self._sizes[role]
        if recorded := self.status.pool(role):
            return recorded.desired_replicas
        return max(running, default=service.spec.first_sizes[role])

    def _saved_state(self, service: InferenceService, live: Live) -> ScalerState:
        name = objects.scaler_record(service, "")["metadata"]["name"]
        saved = next((each for each in live["ConfigMap"] if each["metadata"]["name"] == name), {})
        return record.load(saved.get("data", {}).get(record.RECORD_FILE), f"{self._kube.namespace}/{name}")

    async def _tell(self, notice: Notice, now: float) -> None:
        self._told = {told: at for told, at in self._told.items() if now - at < _REPEAT_AFTER_S}
        if notice in self._told:
            return
        self._told[notice] = now
        log.info("%s/%s: %s: %s", self._kube.namespace, self._name, notice.reason, notice.message)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{self._name}-"},
            "involvedObject": reference(self._name, self.uid) | {"namespace": self._kube.namespace},
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message[:1024],
            "source": {"component": "phasewise"},
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }
        try:
            await self._kube.create(event)
        except KubeError as error:
            log.warning("cannot record that Event: %s", error)
