"""One request's way through a prefill worker and a decode worker."""

import asyncio
import secrets
import time

from phasewise_router.errors import ApiError, overloaded
from phasewise_router.link import Link
from phasewise_router.meters import RouterMeters
from phasewise_router.revision import Revision
from phasewise_router.timing import Record
from phasewise_wire.metrics import Detour
from phasewise_wire.pace import PATIENCE
from phasewise_wire.roles import Role
from phasewise_wire.settings import RouterSettings
from phasewise_wire.tokens import FinishReason, finish_reason
from phasewise_wire.worker_pb2 import Event, Sampling, Submit

_MOST_LOSSES = 2  # a request that kills its worker must not go on to kill the pool


class Flight:
    """Decode is asked as soon as prefill has started, so that the transfer overlaps the computing."""

    def __init__(
        self,
        revision: Revision,
        prompt: list[int],
        hashes: list[bytes],
        sampling: Sampling,
        record: Record,
        meters: RouterMeters,
        settings: RouterSettings,
        queue_timeout_s: float,
    ) -> None:
        self.hashes = hashes
        self.arrived = record.arrived
        self.prompt_tokens = self.work = len(prompt)
        self.max_tokens = sampling.max_tokens
        self.deferred = False
        self.output: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._revision, self._prompt, self._sampling = revision, prompt, sampling
        self._record, self._meters, self._queue_timeout_s = record, meters, queue_timeout_s
        self._settings, self._dispatcher = settings, revision.dispatcher
        self._id = secrets.randbits(64)
        self._links: dict[Role, Link] = {}
        self._kv_source = ""
        self._losses = 0
        self._error: ApiError | None = None
        self._changed = asyncio.Event()
        self._timeout: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._wait_for(Role.PREFILL)

    async def tokens_after(self, count: int) -> list[int]:
        """Wait for more tokens than the first `count`, and return the new ones."""
        while len(self.output) == count:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        return self.output[count:]

    def close(self) -> None:
        """Leave the queue, and free whatever either worker still has."""
        self._dispatcher.withdraw(self)
        self._stop_timeout()
        while self._links:
            self._links.popitem()[1].cancel(self._id)

    def on_assigned(self, link: Link, detour: Detour | None) -> None:
        self._links[link.role] = link
        if not self.output:
            self._record.detour = detour
        submit = Submit(id=self._id, prompt=self._prompt, output=self.output, sampling=self._sampling)
        if link.role is Role.PREFILL:
            submit.hold_kv = self._sampling.max_tokens > 1
        else:
            submit.kv_source, submit.awaits_first_token = self._kv_source, not self.output and not detour
            submit.itl_target_s = self._settings.itl_target_s
            submit.pace_s = PATIENCE * self._settings.ttft_target_s if detour else 0
        link.submit(submit, self)

    def on_event(self, link: Link, event: Event) -> None:
        record, now = self._record, time.monotonic()
        if event.kind == Event.STARTED:
            self._stop_timeout()
        if event.kind == Event.REFUSED:
            del self._links[link.role]
            self._enqueue(self._stage_of(link))
        elif event.kind == Event.FAILED:
            self._fail(ApiError(500, f"The {link.role} worker failed the request: {event.error}."))
        elif event.kind == Event.STARTED and link.role is Role.PREFILL:
            record.prefill_started, record.cached_tokens = now, event.cached_tokens
            record.held_up_by_decode |= self._revision.held_up_by_decode
            if self._sampling.max_tokens > 1:
                self._kv_source = link.address
                self._wait_for(Role.DECODE)
        elif event.kind == Event.STARTED:
            if self._stage_of(link) is Role.PREFILL and not record.prefill_started:
                record.prefill_started, record.cached_tokens = now, event.cached_tokens
            record.decode_started = record.decode_started or now
            if not self._kv_source:
                record.kv_loaded = record.kv_loaded or now
        elif event.kind == Event.LOADED:
            record.kv_loaded, self._kv_source = record.kv_loaded or now, ""
            delay_s = now - max(record.first_token or now, record.decode_started or now)
            self._dispatcher.transfers.moved(self.prompt_tokens, delay_s, now)

    def on_token(self, link: Link, token: int) -> None:
        self.output.append(token)
        self._meters.token(self._record, time.monotonic())
        self._changed.set()
        if self.deferred and len(self.output) == 1:
            self._meters.deferred.inc()
        self.finish_reason = finish_reason(token, len(self.output), self._sampling, self._revision.eos_tokens)
        if self.finish_reason:
            self._dispatcher.transfers.answered(len(self.output))
            self.close()
        elif link.role is Role.PREFILL and (decode := self._links.get(Role.DECODE)):
            decode.send_first_token(self._id, token)

    def on_lost(self, link: Link) -> None:
        del self._links[link.role]
        if link.role is Role.PREFILL and self.output:
            self._kv_source = ""  # decode computes whatever it has not pulled yet
            return
        self._losses += 1
        if self._losses > _MOST_LOSSES:
            self._fail(ApiError(502, f"The request lost its worker {self._losses} times, and was given up."))
            return
        if (stage := self._stage_of(link)) is Role.PREFILL:
            self.close()
            self._id = secrets.randbits(64)  # so that news of the first attempt is ignored
            self._kv_source, self._record.prefill_started = "", None
        self._wait_for(stage)

    def _stage_of(self, link: Link) -> Role:
        """What the worker is doing for this request, whichever pool it is in."""
        return Role.PREFILL if self._record.detour and not self.output else link.role

    def _enqueue(self, stage: Role) -> None:
        if stage is Role.PREFILL:
            self._dispatcher.add_prompt(self, time.monotonic())
        else:
            self._dispatcher.add_answer(self)

    def _wait_for(self, role: Role) -> None:
        """The timeout runs until a worker starts the request, however many refuse it first."""
        self._stop_timeout()
        self._record.held_up_by_decode |= self._revision.held_up_by_decode
        self._timeout = asyncio.get_running_loop().call_later(self._queue_timeout_s, self._time_out, role)
        self._enqueue(role)

    def _time_out(self, role: Role) -> None:
        waited = f"{self._queue_timeout_s:g} s"
        if self._revision.links[role] or self._revision.links[Role.DECODE]:
            self._fail(overloaded(f"no {role} worker had room for {waited}"))
        else:
            self._fail(ApiError(503, f"No {role} worker came up within {waited}.", code="not_ready"))

    def _stop_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()

    def _fail(self, error: ApiError) -> None:
        self.close()
        self._error = error
        self._changed.set()
