"""Which worker gets a request, judged by what the workers report."""

from collections.abc import Container, Iterable, Sequence
from typing import Protocol, TypeVar


class Candidate(Protocol):
    """A worker's last report, plus what this router has sent it since."""

    @property
    def pending_tokens(self) -> int: ...
    @property
    def context_tokens(self) -> int: ...
    @property
    def block_tokens(self) -> int: ...
    @property
    def cached(self) -> Container[bytes]: ...


_Worker = TypeVar("_Worker", bound=Candidate)


def choose_prefill(workers: Iterable[_Worker], hashes: Sequence[bytes]) -> _Worker:
    """The one with least to compute before this prompt's first token."""
    return min(workers, key=lambda w: w.pending_tokens - w.block_tokens * _cached_blocks(w.cached, hashes))


def choose_decode(workers: Iterable[_Worker]) -> _Worker:
    """The one with least context to read each step."""
    return min(workers, key=lambda worker: worker.context_tokens)


def _cached_blocks(cached: Container[bytes], hashes: Sequence[bytes]) -> int:
    return next((index for index, block_hash in enumerate(hashes) if block_hash not in cached), len(hashes))
