"""Pod templates."""

from dataclasses import dataclass

from phasewise_operator.launch import flags, identity_flags, worker_flags
from phasewise_operator.manifests.merge import merge
from phasewise_operator.manifests.metadata import FETCH, Manifest, selector
from phasewise_operator.revision import model_revision, needs_commit
from phasewise_operator.spec import InferenceService, PodTemplate
from phasewise_wire.roles import GRPC_PORT, HTTP_PORT, METRICS_PORT, Role

SETTINGS_FILE = "router.json"
_USER = 65532
_GRACE_S = 120  # above the processes' own drain timeouts
_LONGEST_LOAD_S = 2 * 3600


@dataclass(frozen=True)
class Images:
    control_plane: str
    cpu_worker: str
    cuda_worker: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


def router_template(service: InferenceService, images: Images) -> Manifest:
    command = [
        "router",
        *identity_flags(service),
        *flags(settings=f"/settings/{SETTINGS_FILE}", drain_delay=5),
    ]
    spec = _pod_spec(images.control_plane, command, images)
    _serve(spec, "http", HTTP_PORT)
    _mount(spec, "settings", "/settings", {"configMap": {"name": f"{service.name}-router"}}, read_only=True)
    labels = selector(service, Role.ROUTER)
    spec["topologySpreadConstraints"] = [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }
    ]
    return _template(spec, service.spec.router.template, labels)


def worker_template(
    service: InferenceService, role: Role, revision: str, commit: str | None, images: Images
) -> Manifest:
    engine, pool, uri = service.spec.engine, service.spec.pool(role), service.spec.model.uri
    claim = None
    if uri.startswith("pvc://") and not engine.is_simulated:
        claim, _, path = uri.removeprefix("pvc://").partition("/")
        uri = f"file:///models/{path}"
    default_image = images.cuda_worker if pool.gpu_count else images.cpu_worker
    image = engine.image or (images.control_plane if engine.is_simulated else default_image)
    spec = _pod_spec(image, [role, *worker_flags(service, role, revision, uri, commit)], images)
    main = spec["containers"][0]
    main["args"] = pool.args or []
    _serve(spec, "grpc", GRPC_PORT)
    main["startupProbe"] = _probe("/readyz", period=2, failures=_LONGEST_LOAD_S // 2)
    _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if claim:
        source = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
        _mount(spec, "model", "/models", source, read_only=True)
    if needs_commit(service.spec):
        _use_hub(spec, service)
    if pool.gpu_count:
        resource = pool.gpu_resource or "nvidia.com/gpu"
        main["resources"]["limits"] = {resource: pool.gpu_count}
        spec["tolerations"] = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    return _template(spec, pool.template, selector(service, role, revision))


def fetch_template(service: InferenceService, revision: str, images: Images) -> Manifest:
    """A pod that finds the model's commit, so that the operator needs neither the token nor the hub.

    It is a prefill pod with no GPU, so whatever lets workers reach the hub lets it too.
    """
    model = service.spec.model
    template = worker_template(service, Role.PREFILL, revision, None, images)
    worker = template["spec"]["containers"][0]
    command = ["fetch", *flags(model=model.uri, model_revision=model_revision(service.spec))]
    main = _pod_spec(images.control_plane, command + ["--download"] * bool(model.cache), images)[
        "containers"
    ][0]
    main |= {key: worker[key] for key in ("env", "envFrom", "volumeMounts") if key in worker}
    template["spec"] |= {
        "containers": [main],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    template["metadata"]["labels"] |= selector(service, FETCH, revision)
    return template


def _pod_spec(image: str, command: list[str], images: Images) -> Manifest:
    main = {
        "name": "main",
        "image": image,
        "imagePullPolicy": images.pull_policy,
        "command": ["phasewise", *(word.replace("$", "$$") for word in command)],  # or $(NAME) would expand
        "env": [
            {"name": "PHASEWISE_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "HOME", "value": "/tmp"},
        ],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec: Manifest = {
        "containers": [main],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": name} for name in images.pull_secrets],
        "terminationGracePeriodSeconds": _GRACE_S,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    _mount(spec, "tmp", "/tmp", {"emptyDir": {}})
    return spec


def _serve(spec: Manifest, port_name: str, port: int) -> None:
    spec["containers"][0] |= {
        "ports": [
            {"name": port_name, "containerPort": port},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "livenessProbe": _probe("/healthz", period=10, failures=6),
    }


def _probe(path: str, period: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": "metrics"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _mount(spec: Manifest, name: str, path: str, source: Manifest, read_only: bool = False) -> None:
    spec.setdefault("volumes", []).append({"name": name, **source})
    mount = {"name": name, "mountPath": path, "readOnly": read_only}
    spec["containers"][0].setdefault("volumeMounts", []).append(mount)


def _use_hub(spec: Manifest, service: InferenceService) -> None:
    model, env = service.spec.model, spec["containers"][0]["env"]
    claim = {"persistentVolumeClaim": {"claimName": model.cache.claim_name}} if model.cache else None
    _mount(spec, "cache", "/cache", claim or {"emptyDir": {}})
    env.append({"name": "HF_HUB_CACHE", "value": "/cache"})
    if token := model.token_secret_ref:
        key = {"name": token.name, "key": token.key or "token"}
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": key}})


def _template(spec: Manifest, theirs: PodTemplate | None, labels: dict[str, str]) -> Manifest:
    template = merge({"metadata": {}, "spec": spec}, theirs.model_dump(exclude_none=True) if theirs else {})
    merged: Manifest = merge(template, {"metadata": {"labels": labels}})  # selectors depend on ours
    return merged
