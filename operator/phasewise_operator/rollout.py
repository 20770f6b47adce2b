"""Splits each pool's size among revisions. The scaler sizes a pool; only this decides `replicas`."""

from collections.abc import Mapping
from dataclasses import dataclass

from phasewise_wire.roles import POOLS, Role

Counts = Mapping[Role, int]


@dataclass(frozen=True)
class Split:
    current: str | None
    replicas: Mapping[str, Counts]  # a revision that is not here is removed


def split(sizes: Counts, current: str | None, target: str, ready: Mapping[str, Counts]) -> Split:
    """Start the target beside the current revision, and retire that one as the target gets ready."""
    new, old = ready.get(target, {}), ready.get(current or "", {})
    if current == target:
        return Split(current, {target: sizes})
    if not is_whole(new):
        return Split(current, {target: sizes} | ({current: sizes} if current else {}))
    if current is None or not is_whole(old) or all(new[role] >= sizes[role] for role in POOLS):
        return Split(target, {target: sizes})
    # One of each stays to the end, since the old workers of one pool need those of the other.
    return Split(current, {target: sizes, current: {role: max(1, sizes[role] - new[role]) for role in POOLS}})


def is_whole(ready: Counts) -> bool:
    return all(ready.get(role) for role in POOLS)
