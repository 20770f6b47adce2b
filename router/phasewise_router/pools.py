"""The engine that serves from Phasewise's own prefill and decode workers."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from phasewise_router.dispatch import QueuePolicy
from phasewise_router.engine import Delta
from phasewise_router.errors import ApiError, overloaded
from phasewise_router.fleet import Fleet
from phasewise_router.flight import Flight
from phasewise_router.meters import RouterMeters
from phasewise_router.parsing import Generation
from phasewise_router.prompts import sampling_for
from phasewise_router.revision import Revision
from phasewise_router.text import Detokenizer, StopFilter
from phasewise_router.timing import Record
from phasewise_wire.roles import POOLS, Role
from phasewise_wire.settings import RouterSettings
from phasewise_wire.tokens import block_hashes
from phasewise_wire.worker_pb2 import Sampling

_CHARACTERS_A_TOKEN = 4
_INLINE_SIZE = 4096  # characters or tokens; a larger prompt would stall other streams


@dataclass(frozen=True)
class QueueLimits:
    requests: int = 1024
    seconds: float = 120.0
    waking_seconds: float = 1800.0
    policy: QueuePolicy = field(default_factory=QueuePolicy)


class PoolEngine:
    def __init__(
        self, fleet: Fleet, meters: RouterMeters, limits: QueueLimits, settings: Callable[[], RouterSettings]
    ) -> None:
        self._fleet, self._meters, self._limits, self._settings = fleet, meters, limits, settings
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="tokenizer")
        self._tokenizing = self._held = 0

    @property
    def ready(self) -> bool:
        return self._fleet.wakes or self._fleet.pick() is not None

    def queued(self, role: Role) -> int:
        return self._fleet.queued(role) + self._held

    async def generate(self, request: Generation, record: Record) -> AsyncGenerator[Delta, None]:
        revision = self._fleet.pick() or await self._wake(request, record)
        prompt, hashes, sampling = await self._prepare(request, revision)
        record.prepared, record.prompt_tokens, record.simulated = (
            time.monotonic(),
            len(prompt),
            revision.simulated,
        )
        if not record.woken:
            self._meters.arrived(len(prompt))  # before any refusal: a refused request is still demand
        if sum(map(self._fleet.queued, POOLS)) >= self._limits.requests:
            record.held_up_by_decode = revision.held_up_by_decode
            raise overloaded(f"{self._limits.requests} requests are waiting already")

        flight = Flight(
            revision, prompt, hashes, sampling, record, self._meters, self._settings(), self._limits.seconds
        )
        # A completion continues the prompt's text; a chat answer begins its own.
        detokenizer = Detokenizer(revision.prompter.tokenizer.decode, () if request.messages else prompt)
        stops = StopFilter(request.stop)
        count = 0
        flight.start()
        try:
            while True:
                text, first = "", count == 0
                for token in await flight.tokens_after(count):
                    count += 1
                    reason = flight.finish_reason if count == len(flight.output) else None
                    piece = "" if reason == "stop" else detokenizer.add(token)
                    text += stops.add(
                        piece + detokenizer.rest() if reason else piece, count > request.min_tokens
                    )
                    if stops.stopped or reason:
                        flight.close()
                        record.answer_tokens = count
                        yield Delta(text + stops.rest(), "stop" if stops.stopped else reason)
                        return
                if text or first:
                    yield Delta(text, None)
        finally:
            flight.close()

    async def _wake(self, request: Generation, record: Record) -> Revision:
        """Hold a request until there is a worker. The scaler sees it as queued for both pools."""
        # With no worker there is no tokenizer, and the demand must be known now.
        is_text = bool(request.messages) or isinstance(request.prompt, str)
        self._meters.arrived(math.ceil(_size(request) / (_CHARACTERS_A_TOKEN if is_text else 1)))
        if not self._fleet.wakes:
            raise ApiError(503, "No prefill and decode workers are ready yet.", code="not_ready")
        record.woken = math.inf
        if self._held >= self._limits.requests:
            raise overloaded(f"{self._limits.requests} requests are waiting for a worker to start")
        self._held += 1
        try:
            revision = await asyncio.wait_for(self._fleet.woken(), self._limits.waking_seconds)
        except TimeoutError:
            message = f"No worker came up within {self._limits.waking_seconds:g} s."
            raise ApiError(503, message, code="not_ready") from None
        finally:
            self._held -= 1
        record.woken = time.monotonic()
        return revision

    async def _prepare(
        self, request: Generation, revision: Revision
    ) -> tuple[list[int], list[bytes], Sampling]:
        def prepare() -> tuple[list[int], list[bytes], Sampling]:
            prompt = revision.prompter.tokens(request)
            sampling = sampling_for(request, len(prompt), revision.max_model_len, revision.default_max_tokens)
            return prompt, block_hashes(prompt, revision.block_tokens), sampling

        if _size(request) <= _INLINE_SIZE:
            return prepare()
        if self._tokenizing >= self._limits.requests:
            raise overloaded(f"{self._limits.requests} prompts are waiting for the tokenizer")
        self._tokenizing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, prepare)
        finally:
            self._tokenizing -= 1


def _size(request: Generation) -> int:
    """In characters, or in tokens if the prompt came as such."""
    return len(request.prompt) + sum(len(message["content"]) + 16 for message in request.messages or ())
