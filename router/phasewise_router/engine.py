"""What the HTTP API needs from an engine: a validated request in; text, usage and stage times out."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from phasewise_router.parsing import Generation
from phasewise_router.timing import Record
from phasewise_wire.tokens import FinishReason


class Delta(NamedTuple):
    text: str
    finish_reason: FinishReason | None


class Engine(Protocol):
    @property
    def ready(self) -> bool:
        """Whether a request would be served."""

    def generate(self, request: Generation, record: Record) -> AsyncGenerator[Delta, None]:
        """Stream the answer, filling in `record`. Closing the generator cancels the request.

        The first delta comes with the first token, so an error before it can still set the HTTP status.
        """
