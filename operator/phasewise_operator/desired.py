"""From a resource and the objects that exist, to the objects that should."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from phasewise_operator import rollout
from phasewise_operator.diagnosis import deployment_problem, has_ended, is_ready, pod_problem
from phasewise_operator.manifests import objects
from phasewise_operator.manifests.metadata import FETCH, REVISION, ROLE, Manifest, label
from phasewise_operator.manifests.pods import Images, worker_template
from phasewise_operator.revision import StoredRevision, model_revision, needs_commit, revision_id
from phasewise_operator.spec import InferenceService
from phasewise_operator.status import Problem, Progress, is_serving
from phasewise_wire.roles import POOLS, Role

Live = Mapping[str, list[Manifest]]  # by kind


@dataclass(frozen=True)
class Desired:
    objects: list[Manifest]  # in the order to create them
    revisions: dict[str, StoredRevision]
    progress: Progress


def ready_pods(live: Live, role: Role) -> list[Manifest]:
    return [pod for pod in live["Pod"] if label(pod, ROLE) == role and is_ready(pod)]


def replicas(live: Live, role: Role) -> list[int]:
    """What each of the pool's Deployments asks for."""
    return [each["spec"]["replicas"] for each in live["Deployment"] if label(each, ROLE) == role]


def occupied(live: Live, role: Role) -> int:
    """The replicas that hold a GPU, or that may get one at any moment."""
    pods = [pod for pod in live["Pod"] if label(pod, ROLE) == role and not has_ended(pod)]
    leaving = sum(bool(pod["metadata"].get("deletionTimestamp")) for pod in pods)
    return max(len(pods), sum(replicas(live, role)) + leaving)


def desired_state(
    service: InferenceService,
    live: Live,
    stored: Mapping[str, StoredRevision],
    current: str | None,
    sizes: rollout.Counts,
    images: Images,
) -> Desired:
    target = revision_id(service.spec)
    revisions = dict(stored)
    if target not in revisions and (rendered := _render(service, target, live, stored, images)):
        revisions[target] = rendered
    ready: dict[str, Counter[Role]] = defaultdict(Counter)
    for role in POOLS:
        for pod in ready_pods(live, role):
            ready[label(pod, REVISION)][role] += 1
    split = rollout.split(
        sizes, current if current in revisions else None, target, ready, service.spec.first_sizes
    )
    revisions = {name: revisions[name] for name in split.replicas if name in revisions}

    wanted = [objects.stored_revision(service, revision) for revision in revisions.values()]
    wanted += objects.front_end(service, images)
    for name, revision in revisions.items():
        wanted += [objects.pool(service, revision, role, split.replicas[name][role]) for role in POOLS]
    if target not in revisions:
        wanted.append(objects.fetch_job(service, target, images))

    counts = {role: len(ready_pods(live, role)) for role in Role}
    progress = Progress(
        url=f"http://{service.name}.{service.metadata.namespace}.svc/v1",
        ready=counts,
        serving=counts[Role.ROUTER] > 0
        and is_serving(service.spec, ready.values(), split.current is not None),
        current_revision=split.current,
        target_revision=target,
        model_commit=revisions[target].model_commit if target in revisions else None,
        problems=_problems(live, {target, *revisions}),
    )
    return Desired(wanted, revisions, progress)


def _render(
    service: InferenceService, target: str, live: Live, stored: Mapping[str, StoredRevision], images: Images
) -> StoredRevision | None:
    """None until the model's commit is known."""
    source = service.spec.model.uri, model_revision(service.spec)
    commit = None
    if needs_commit(service.spec):
        # A change of image or flags must not bring in newer weights.
        known = [
            each.model_commit for each in stored.values() if (each.model_uri, each.model_revision) == source
        ]
        commit = next(filter(None, known), None) or _fetched_commit(live, target)
        if commit is None:
            return None
    templates = {str(role): worker_template(service, role, target, commit, images) for role in POOLS}
    return StoredRevision(
        id=target, model_uri=source[0], model_revision=source[1], model_commit=commit, templates=templates
    )


def _fetched_commit(live: Live, revision: str) -> str | None:
    for pod in live["Pod"]:
        if (label(pod, ROLE), label(pod, REVISION)) == (FETCH, revision):
            for container in pod.get("status", {}).get("containerStatuses", []):
                message: str = container.get("state", {}).get("terminated", {}).get("message", "")
                if container["name"] == "main" and re.fullmatch(r"[0-9a-f]{40,64}", message):
                    return message
    return None


def _problems(live: Live, revisions: set[str]) -> dict[str, Problem]:
    def ours(kind: str, part: str) -> list[Manifest]:
        return [x for x in live[kind] if label(x, ROLE) == part and label(x, REVISION) in {"", *revisions}]

    problems: dict[str, Problem] = {}
    for part in (FETCH, *POOLS, Role.ROUTER):
        name, pods = "model download" if part == FETCH else part, sorted(ours("Pod", part), key=has_ended)
        if any(map(is_ready, pods)):
            pods = [pod for pod in pods if not has_ended(pod)]
        found = [pod_problem(pod, name) for pod in pods]
        found += [deployment_problem(deployment, name) for deployment in ours("Deployment", part)]
        if problem := next(filter(None, found), None):
            problems[part] = problem
    return problems
