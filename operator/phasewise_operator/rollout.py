"""Splits each pool's size among revisions. The scaler sizes a pool; only this decides `replicas`."""

from collections.abc import Mapping
from dataclasses import dataclass

from phasewise_wire.roles import POOLS, Role

Counts = Mapping[Role, int]


@dataclass(frozen=True)
class Split:
    current: str | None
    replicas: Mapping[str, Counts]  # a revision that is not here is removed


def split(
    sizes: Counts, current: str | None, target: str, ready: Mapping[str, Counts], least: Counts | None = None
) -> Split:
    """Start the target beside the current revision, and retire that one as the target gets ready.

    The target must run `least` workers first, so that pools at zero do not let it pass untried.
    """
    if current == target:
        return Split(current, {target: sizes})
    new, old = (
        {role: ready.get(name or "", {}).get(role, 0) for role in POOLS} for name in (target, current)
    )
    tried = {role: max(sizes[role], least[role] if least else 0) for role in POOLS}
    if not _is_whole(new, tried):
        return Split(current, {target: tried} | ({current: sizes} if current else {}))
    if current is None or not _is_whole(old, sizes) or all(new[role] >= sizes[role] for role in POOLS):
        return Split(target, {target: sizes})
    # One of each stays to the end, since the old workers of one pool need those of the other.
    left = {role: max(min(1, sizes[role]), sizes[role] - new[role]) for role in POOLS}
    return Split(current, {target: tried, current: left})


def _is_whole(ready: Counts, sizes: Counts) -> bool:
    return all(ready[role] or not sizes[role] for role in POOLS)
