"""The engine that serves from Phasewise's own prefill and decode workers."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from phasewise_router.admission import Admission
from phasewise_router.dispatch import QueuePolicy
from phasewise_router.engine import Delta
from phasewise_router.errors import ApiError, not_ready, overloaded
from phasewise_router.fleet import Fleet
from phasewise_router.flight import Errand, Flight, StrandedError
from phasewise_router.meters import RouterMeters
from phasewise_router.parsing import Generation
from phasewise_router.prompts import Prepared, sampling_for
from phasewise_router.revision import Revision
from phasewise_router.text import AnswerText, Detokenizer
from phasewise_router.timing import Record
from phasewise_wire.roles import POOLS, Role
from phasewise_wire.settings import RouterSettings
from phasewise_wire.tokens import block_hashes

_CHARACTERS_A_TOKEN = 4
_INLINE_SIZE = 4096  # characters or tokens; a larger prompt would stall other streams


@dataclass(frozen=True)
class QueueLimits:
    requests: int = 1024
    seconds: float = 120.0
    waking_seconds: float = 1800.0
    policy: QueuePolicy = field(default_factory=QueuePolicy)
    silence_seconds: float = 10.0  # after which a worker is lost


class PoolEngine:
    def __init__(
        self, fleet: Fleet, meters: RouterMeters, limits: QueueLimits, settings: Callable[[], RouterSettings]
    ) -> None:
        self.fleet, self._meters, self._limits, self._settings = fleet, meters, limits, settings
        self._admission = Admission(limits.seconds)
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="tokenizer")
        self._tokenizing = self._held = 0

    @property
    def ready(self) -> bool:
        return bool(self.fleet.usable()) or self._hold_s() > 0

    def queued(self, role: Role) -> int:
        return self.fleet.queued(role) + self._held

    def overdue(self) -> int:
        settings = self._settings()
        due, longest = time.monotonic() - settings.ttft_target_s, settings.ttft_max_prompt_tokens or math.inf
        queues = [each.dispatcher.prompts for each in self.fleet.revisions]
        waiting = (prompt for queue in queues for prompt in (*queue.timely, *queue.deferred))
        return sum(prompt.arrived < due and prompt.prompt_tokens <= longest for prompt in waiting)

    async def generate(self, request: Generation, record: Record) -> AsyncGenerator[Delta, None]:
        revision = self.fleet.pick() or await self._hold(request, record)
        prepared = await self._prepare(request, revision)
        record.prepared, record.prompt_tokens = time.monotonic(), len(prepared.prompt)
        if not record.woken:  # before any refusal: a refused request is still demand
            self._meters.arrived(record.prompt_tokens)
        self._admit(revision, record)

        errand, text = Errand(record, self._settings()), None
        while True:
            revision = self.fleet.keep(revision)
            # A completion continues the prompt's text; a chat answer begins its own.
            if not text or not errand.output:
                context = () if request.messages else prepared.prompt
                detokenizer = Detokenizer(revision.prompter.tokenizer.decode, context)
                text = AnswerText(detokenizer, request.stop, request.min_tokens)
                record.prompt_tokens, record.simulated = len(prepared.prompt), revision.simulated
            flight = Flight(revision, prepared, errand, self._meters, self._admission, self._limits.seconds)
            flight.start()
            try:
                while True:
                    is_first = not text.count
                    delta = text.add(await flight.tokens_after(text.count), flight.finish_reason)
                    if delta.finish_reason:
                        flight.close()
                        record.answer_tokens = text.count
                        self._admission.answered(text.count)
                        yield delta
                        return
                    if delta.text or is_first:
                        yield delta
            except StrandedError as stranded:
                revision = stranded.revision
            finally:
                flight.close()
            prepared = _moved(prepared, revision) if errand.output else await self._prepare(request, revision)

    def _admit(self, revision: Revision, record: Record) -> None:
        prompts, answers = map(self.fleet.queued, POOLS)
        queues = [each.dispatcher.prompts for each in self.fleet.revisions]
        work = sum(queue.timely_work + queue.deferred_work for queue in queues)
        wait_s = self._admission.excess_wait_s(prompts, work, answers, time.monotonic())
        if prompts + answers >= self._limits.requests:
            cause = f"{self._limits.requests} requests are waiting already"
        elif wait_s and not record.woken:
            cause = f"a new request would wait about {wait_s:.0f} s"
        else:
            return
        record.held_up_by_decode = revision.held_up_by_decode or answers > prompts
        raise overloaded(cause)

    def _hold_s(self) -> float:
        """How long a request may wait for a worker that it wakes, or for one that replaces the last."""
        if self.fleet.wakes:
            return self._limits.waking_seconds
        return self.fleet.usable_at + self._limits.seconds - time.monotonic()

    async def _hold(self, request: Generation, record: Record) -> Revision:
        """Hold a request until there is a worker. The scaler sees it as queued for both pools."""
        # With no worker there is no tokenizer, and the demand must be known now.
        is_text = bool(request.messages) or isinstance(request.prompt, str)
        self._meters.arrived(math.ceil(_size(request) / (_CHARACTERS_A_TOKEN if is_text else 1)))
        if (hold_s := self._hold_s()) <= 0:
            raise not_ready("No prefill and decode workers are ready yet.")
        record.woken = math.inf
        if self._held >= self._limits.requests:
            raise overloaded(f"{self._limits.requests} requests are waiting for a worker to start")
        self._held += 1
        try:
            async with asyncio.timeout(hold_s):
                revision = await self.fleet.woken()
        except TimeoutError:
            raise not_ready(f"No worker came up within {round(hold_s, 1):g} s.") from None
        finally:
            self._held -= 1
        record.woken = time.monotonic()
        return revision

    async def _prepare(self, request: Generation, revision: Revision) -> Prepared:
        def prepare() -> Prepared:
            prompt, salt = revision.prompter.tokens(request, revision.max_model_len), request.cache_salt
            sampling = sampling_for(request, len(prompt), revision.max_model_len, revision.default_max_tokens)
            return Prepared(prompt, block_hashes(prompt, revision.block_tokens, salt), sampling, salt)

        _check_salt(request.cache_salt, revision)
        if _size(request) <= _INLINE_SIZE:
            return prepare()
        if self._tokenizing >= self._limits.requests:
            raise overloaded(f"{self._limits.requests} prompts are waiting for the tokenizer")
        self._tokenizing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, prepare)
        finally:
            self._tokenizing -= 1


def _check_salt(salt: bytes, revision: Revision) -> None:
    if salt and not revision.salts_cache:
        message = "cache_salt is not supported by this service's workers, whose image is too old."
        raise ApiError(400, message, "cache_salt", "unsupported_parameter")


def _moved(prepared: Prepared, revision: Revision) -> Prepared:
    """A request in mid-answer, for a revision with the same tokens. That one's context may be shorter."""
    _check_salt(prepared.salt, revision)
    sampling = prepared.sampling
    sampling.max_tokens = min(sampling.max_tokens, revision.max_model_len - len(prepared.prompt))
    return prepared


def _size(request: Generation) -> int:
    """In characters, or in tokens if the prompt came as such."""
    return len(request.prompt) + sum(len(message["content"]) + 16 for message in request.messages or ())
