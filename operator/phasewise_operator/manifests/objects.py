"""The objects that a service owns."""

from phasewise_operator.launch import router_settings
from phasewise_operator.manifests.metadata import FETCH, Manifest, owned, selector
from phasewise_operator.manifests.pods import SETTINGS_FILE, Images, fetch_template, router_template
from phasewise_operator.revision import StoredRevision
from phasewise_operator.scaler.record import RECORD_FILE
from phasewise_operator.spec import InferenceService
from phasewise_wire.roles import GRPC_PORT, POOLS, Role


def front_end(service: InferenceService, images: Images) -> list[Manifest]:
    """What does not depend on the revision: the routers, their settings, and the Services."""
    labels, name = selector(service, Role.ROUTER), f"{service.name}-router"
    workers = [f"{service.name}-{role}.{service.metadata.namespace}.svc:{GRPC_PORT}" for role in POOLS]
    settings = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": owned(service, name, labels),
        "data": {SETTINGS_FILE: router_settings(service, workers).model_dump_json(indent=2)},
    }
    endpoint = {"type": "ClusterIP", "ports": [{"name": "http", "port": 80, "targetPort": "http"}]}
    # Routers learn a worker's address while it loads, so a DNS cache adds nothing to a cold start.
    headless = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "ports": [{"name": "grpc", "port": GRPC_PORT}],
    }
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "100%"}}
    return [
        settings,
        _service(service, service.name, Role.ROUTER, endpoint),
        *(_service(service, f"{service.name}-{role}", role, headless) for role in POOLS),
        _deployment(
            service, name, labels, router_template(service, images), service.spec.router.replicas, strategy
        ),
    ]


def pool(service: InferenceService, revision: StoredRevision, role: Role, replicas: int) -> Manifest:
    # The template changes only by drift. Undoing that must not wait for a spare GPU.
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 1}}
    name, labels = f"{service.name}-{role}-{revision.id}", selector(service, role, revision.id)
    return _deployment(service, name, labels, revision.templates[role], replicas, strategy)


def stored_revision(service: InferenceService, revision: StoredRevision) -> Manifest:
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": owned(service, f"{service.name}-{revision.id}", selector(service, revision=revision.id)),
        "revision": service.metadata.generation,
        "data": revision.model_dump(),
    }


def scaler_record(service: InferenceService, text: str) -> Manifest:
    metadata = owned(service, f"{service.name}-scaler", selector(service))
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {RECORD_FILE: text}}


def fetch_job(service: InferenceService, revision: str, images: Images) -> Manifest:
    """It tries until it succeeds, so mending the Secret or the network is enough."""
    name = f"{service.name[:48].rstrip('-')}-{FETCH}-{revision}"  # a Job's name must fit in a label
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": owned(service, name, selector(service, FETCH, revision)),
        "spec": {
            "backoffLimit": 2**31 - 1,
            "ttlSecondsAfterFinished": 60,  # if its pod goes before we have read it, it is made anew
            "template": fetch_template(service, revision, images),
        },
    }


def _service(service: InferenceService, name: str, role: Role, spec: Manifest) -> Manifest:
    labels = selector(service, role)
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned(service, name, labels),
        "spec": {"selector": labels, **spec},
    }


def _deployment(
    service: InferenceService,
    name: str,
    labels: dict[str, str],
    template: Manifest,
    replicas: int,
    strategy: Manifest,
) -> Manifest:
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": owned(service, name, labels),
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "strategy": strategy,
            "revisionHistoryLimit": 1,
            "progressDeadlineSeconds": 3 * 3600,
            "template": template,
        },
    }
