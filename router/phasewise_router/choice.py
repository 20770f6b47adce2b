"""Which worker gets a request, judged by what the workers report."""

from collections.abc import Container, Iterable, Sequence
from operator import attrgetter
from typing import Protocol, TypeVar

from phasewise_wire.pace import ITL_SHARE

_LEAST_ROOM = 0.2  # of a decode worker's time, below which it lends none
_LEAST_SLOWDOWN = 2.0  # against prefill: chunks are small, and each new answer holds them up


class Candidate(Protocol):
    """A worker's last report, plus what this router has sent it since. worker.proto explains each figure."""

    @property
    def has_room(self) -> bool: ...
    @property
    def draining(self) -> bool: ...
    @property
    def pending_tokens(self) -> int: ...
    @property
    def context_tokens(self) -> int: ...
    @property
    def prompt_token_s(self) -> float: ...
    @property
    def step_s(self) -> float: ...
    @property
    def behind(self) -> bool: ...
    @property
    def block_tokens(self) -> int: ...
    @property
    def cached(self) -> Container[object]: ...


_Worker = TypeVar("_Worker", bound=Candidate)
_PENDING, _CONTEXT = attrgetter("pending_tokens"), attrgetter("context_tokens")


def choose_prefill(workers: Iterable[_Worker], hashes: Sequence[object]) -> _Worker:
    """The one with least to compute before this prompt's first token."""
    if not hashes:
        return min(workers, key=_PENDING)
    return min(workers, key=lambda worker: worker.pending_tokens - cached_tokens(worker, hashes))


def choose_decode(workers: Iterable[_Worker]) -> _Worker:
    """The one with least context to read each step."""
    return min(workers, key=_CONTEXT)


def choose_lender(
    workers: Iterable[_Worker], tokens: int, within_s: float, itl_s: float, prefill_token_s: float
) -> _Worker | None:
    """The decode worker that would compute a prompt soonest in the time that its answers can spare."""
    best = None
    for worker in workers:
        room = 1 - worker.step_s / (ITL_SHARE * itl_s)
        if (
            worker.step_s
            and room >= _LEAST_ROOM
            and worker.has_room
            and not (worker.behind or worker.draining)
        ):
            token_s = max(worker.prompt_token_s, _LEAST_SLOWDOWN * prefill_token_s)
            seconds = worker.step_s + (worker.pending_tokens + tokens) * token_s / room
            if token_s and seconds < within_s:
                best, within_s = worker, seconds
    return best


def cached_tokens(worker: Candidate, hashes: Sequence[object]) -> int:
    cached = worker.cached
    blocks = next((index for index, block_hash in enumerate(hashes) if block_hash not in cached), len(hashes))
    return blocks * worker.block_tokens
