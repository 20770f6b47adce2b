"""Changes a service's annotations, on a cluster or in local mode."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from phasewise_cli.errors import InputError
from phasewise_cli.local import state_dir as local
from phasewise_operator.schema import describe_errors
from phasewise_operator.spec import KIND, InferenceService, Spec
from phasewise_operator.status import Status


@dataclass(frozen=True)
class Snapshot:
    spec: Spec
    status: Status


Change = Callable[[Snapshot], Mapping[str, str | None]]  # None removes an annotation


def annotate(change: Change, name: str | None, state_dir: Path | None, **cluster: str | None) -> str:
    """Returns the service's name."""
    if state_dir is None:
        if name is None:
            raise InputError("name the service, or give --state-dir for local mode")
        return asyncio.run(_on_cluster(change, name, **cluster))
    if any(cluster.values()):
        raise InputError("--state-dir cannot go with --namespace, --context or --kubeconfig")
    body = local.read(state_dir, local.SERVICE) if local.is_in_use(state_dir) else None
    if not body:
        raise InputError(f"no `phasewise up` is using {state_dir}")
    running = body["metadata"]["name"]
    if name not in (None, running):
        raise InputError(f"{state_dir} belongs to {running}, not to {name}")
    changed = local.annotations(state_dir) | dict(
        change(_snapshot(body | {"status": local.read(state_dir, local.STATUS)}))
    )
    local.write(state_dir, local.ANNOTATIONS, {key: value for key, value in changed.items() if value})
    return str(running)


async def _on_cluster(
    change: Change, name: str, kubeconfig: str | None, context: str | None, namespace: str | None
) -> str:
    from phasewise_operator.cluster.user import AccessError, as_user

    try:
        async with as_user(kubeconfig, context, namespace) as kube:
            body = await kube.get(KIND, name)
            if body is None:
                raise InputError(f"there is no pwsvc named {name} in the namespace {kube.namespace}")
            await kube.annotate(name, change(_snapshot(body)))
            return f"{kube.namespace}/{name}"
    except AccessError as error:
        raise InputError(str(error)) from None


def _snapshot(body: dict[str, Any]) -> Snapshot:
    try:
        return Snapshot(
            InferenceService.model_validate(body).spec, Status.model_validate(body.get("status") or {})
        )
    except ValidationError as invalid:
        raise InputError(f"this release cannot read the service:\n{describe_errors(invalid)}") from None
