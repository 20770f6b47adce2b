"""One pass over one InferenceService: observe, decide, write."""

import logging
import time
from dataclasses import replace

from pydantic import ValidationError

from phasewise_operator.cluster.api import Kube, KubeError
from phasewise_operator.cluster.children import Children
from phasewise_operator.desired import Live, desired_state, ready_pods
from phasewise_operator.events import Notice, notices
from phasewise_operator.manifests.metadata import ROLE, Manifest, label, reference
from phasewise_operator.manifests.pods import Images
from phasewise_operator.revision import StoredRevision
from phasewise_operator.scaler.observation import Observation
from phasewise_operator.scaler.step import ScalerState, decide
from phasewise_operator.schema import describe_errors
from phasewise_operator.signals.prometheus import PrometheusSource
from phasewise_operator.spec import InferenceService
from phasewise_operator.status import Problem, Status, build_status, stuck_status, timestamp
from phasewise_wire.roles import POOLS, Role

log = logging.getLogger(__name__)

_REPEAT_AFTER_S = 120.0


class Reconciler:
    def __init__(self, body: Manifest, kube: Kube, source: PrometheusSource, images: Images) -> None:
        self.body = body  # the newest that the watch has seen
        self._name, self.uid = body["metadata"]["name"], body["metadata"]["uid"]
        self.children = Children(kube, self._name, self.uid)
        self._kube, self._source, self._images = kube, source, images
        self._status = Status.model_validate(body.get("status") or {})
        self._scaler = ScalerState()
        self._sizes: dict[Role, int] = {}
        self._revisions: dict[str, StoredRevision] = {}
        self._told: dict[Notice, float] = {}

    async def reconcile(self) -> None:
        body, now = self.body, time.time()
        try:
            service = InferenceService.model_validate(body)
        except ValidationError as invalid:
            problem = Problem("InvalidSpec", describe_errors(invalid))
            status = stuck_status(self._status, problem, body["metadata"]["generation"], now)
        else:
            status = await self._converge(service, now)
        if status != self._status:
            await self._kube.set_status(self._name, self.uid, status.model_dump(exclude_none=True))
            before, self._status = self._status, status
            for notice in notices(before, status):
                await self._tell(notice, now)

    async def _converge(self, service: InferenceService, now: float) -> Status:
        live = await self.children.live()
        observation = Observation(
            self._source.reading(self._kube.namespace, self._name),
            self._sizes or {role: self._size_found(service, live, role) for role in POOLS},
            {role: frozenset(pod["metadata"]["name"] for pod in ready_pods(live, role)) for role in Role},
        )
        decision, self._scaler = decide(self._scaler, observation, service.spec, now)
        self._sizes = {role: decision.pools[role].replicas for role in POOLS}

        # What we remember comes first, so that a deleted copy is restored as it was.
        for manifest in live["ControllerRevision"]:
            if manifest["data"]["id"] not in self._revisions:
                self._revisions[manifest["data"]["id"]] = StoredRevision.model_validate(manifest["data"])
        current = self._status.current_revision
        desired = desired_state(service, live, self._revisions, current, self._sizes, self._images)
        self._revisions, progress = desired.revisions, desired.progress
        if problem := await self.children.sync(desired.objects):
            progress = replace(progress, problems={"objects": problem, **progress.problems})
        return build_status(service, progress, decision, self._status, now)

    def _size_found(self, service: InferenceService, live: Live, role: Role) -> int:
        """A pool's size when the operator starts."""
        if recorded := self._status.pool(role):
            return recorded.desired_replicas
        running = [each["spec"]["replicas"] for each in live["Deployment"] if label(each, ROLE) == role]
        return max(running, default=service.spec.pool(role).min_replicas)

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
