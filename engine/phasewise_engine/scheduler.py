"""Plans each forward pass: one token for every decoding request, then chunks of prompts."""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum

from phasewise_engine.blocks import BlockPool
from phasewise_wire.tokens import block_hashes, blocks_for
from phasewise_wire.worker_pb2 import Sampling

_TAILS_WORTH_A_STEP = 4


class State(StrEnum):
    WAITING = "waiting"  # for blocks
    LOADING = "loading"  # has blocks, which a transfer is filling
    RUNNING = "running"
    HELD = "held"  # computed, and kept for a transfer
    REMOVED = "removed"


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: list[int]  # the prompt, then the answer so far
    prompt_len: int
    sampling: Sampling
    kv_source: str = ""
    awaits_first_token: bool = False  # another worker samples it
    paced: bool = False  # its prompt is computed only in time that answers can spare
    state: State = State.WAITING
    computed: int = 0  # how many tokens have their KV in `blocks`
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    salt: bytes = b""
    log_id: str = ""
    tail: int = 0  # the most tokens that should be left for the last step of a long prompt

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request, to compute in one step."""

    request: Request
    start: int
    end: int
    samples: bool  # whether the next token is wanted
    size: int = field(init=False)
    prompt_tokens: int = field(init=False)
    is_prefill: bool = field(init=False)  # part of a prompt, or of an answer that is being computed again

    def __post_init__(self) -> None:
        self.size, prompt_left = self.end - self.start, self.request.prompt_len - self.start
        self.prompt_tokens = min(self.size, prompt_left) if prompt_left > 0 else 0
        self.is_prefill = prompt_left > 0 or self.size > 1

    @property
    def tokens(self) -> list[int]:
        return self.request.tokens[self.start : self.end]


@dataclass
class Plan:
    chunks: list[Chunk]
    admitted: list[Request]
    preempted: int


class Scheduler:
    """Call `plan`, run the chunks, then call `complete`. Requests may come and go in between."""

    def __init__(
        self, pool: BlockPool, block_tokens: int, max_batch_tokens: int, max_batch_size: int
    ) -> None:
        self.pool = pool
        self.block_tokens = block_tokens
        self.max_batch_tokens = max_batch_tokens
        self.max_batch_size = max_batch_size
        self.waiting: deque[Request] = deque()
        self.active: list[Request] = []  # loading or running, oldest first
        self.tokens_in_step = 0
        self.lacks_blocks = False  # in the last plan, a request waited or was set back for them
        self._in_step: set[Request] = set()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.state is State.WAITING:
            self.waiting.remove(request)
        elif request.state in (State.LOADING, State.RUNNING):
            self.active.remove(request)
        request.state = State.REMOVED
        if request not in self._in_step:  # else the runner is still writing to its blocks
            self._release(request)

    def hold(self, request: Request) -> None:
        """Stop running a request, and keep its blocks until it is removed."""
        self.active.remove(request)
        request.state = State.HELD

    def loaded(self, request: Request, tokens: int) -> None:
        """End a transfer that left KV for the first `tokens`. Any other tokens are computed here."""
        request.state, request.kv_source = State.RUNNING, ""
        self._advance(request, tokens)

    def plan(self, paced_tokens: int | None = None) -> Plan:
        preempted = self._grow()
        self.lacks_blocks = bool(preempted) or not self.pool.available
        admitted = self._admit()
        chunks = []
        budget = self.max_batch_tokens
        paced = budget if paced_tokens is None else paced_tokens
        for request in self.active:
            if request.state is not State.RUNNING:
                continue
            count = request.remaining
            if count > 1 or request.computed < request.prompt_len:
                count = min(count, budget, paced if request.paced else budget)
                budget, paced = budget - count, max(0, paced - count)
                if request.tail and count == request.remaining > _TAILS_WORTH_A_STEP * request.tail:
                    count, budget = count - request.tail, 0
                elif count == request.remaining == request.tail:
                    budget = 0  # or the cut would put its first token behind the next prompt's chunk
            if count:
                samples = count == request.remaining and not request.awaits_first_token
                chunks.append(Chunk(request, request.computed, request.computed + count, samples))
        self._in_step = {chunk.request for chunk in chunks}
        self.tokens_in_step = sum(chunk.size for chunk in chunks)
        return Plan(chunks, admitted, preempted)

    def complete(self, chunks: list[Chunk], tokens: list[int]) -> list[Request]:
        """Record a step, given a token for each chunk that samples. Returns the requests that gained one."""
        self._in_step, self.tokens_in_step = set(), 0
        for chunk in chunks:
            if chunk.request.state is State.REMOVED:
                self._release(chunk.request)
            else:
                self._advance(chunk.request, chunk.end)
        gained = []
        for request, token in zip((chunk.request for chunk in chunks if chunk.samples), tokens, strict=True):
            if request.state is not State.REMOVED:
                request.tokens.append(token)
                gained.append(request)
        return gained

    def _grow(self) -> int:
        """Give each running request room for its next token, at the cost of the newest if need be."""
        preempted, size = 0, self.block_tokens
        for request in [each for each in self.active if len(each.tokens) > len(each.blocks) * size]:
            while request.state is State.RUNNING and (lacking := self._lacking(request)):
                if blocks := self.pool.claim([], lacking):
                    request.blocks += blocks
                else:
                    self._preempt(next(r for r in reversed(self.active) if r.state is State.RUNNING))
                    preempted += 1
        return preempted

    def _admit(self) -> list[Request]:
        admitted = []
        # Paced prompts are slow on purpose, and must not keep answers out meanwhile.
        running = (r for r in self.active if r.state is State.RUNNING and not r.paced)
        budget = self.max_batch_tokens - sum(request.remaining for request in running)
        # Arrival order is kept, so that a long prompt is never starved.
        while self.waiting and len(self.active) < self.max_batch_size:
            request = self.waiting[0]
            if budget <= 0 and not request.kv_source:
                break
            if not self._allocate(request):
                self.lacks_blocks = True
                break
            self.active.append(self.waiting.popleft())
            admitted.append(request)
            if request.kv_source:
                request.state = State.LOADING
            else:
                request.state = State.RUNNING
                budget -= 0 if request.paced else request.remaining
        return admitted

    def _allocate(self, request: Request) -> bool:
        # Sampling needs the logits of the last token, so that one is never taken from the cache.
        reusable = request.prompt_len if request.kv_source else len(request.tokens) - 1
        matched = self.pool.match(self._hashes(request)[: reusable // self.block_tokens])
        # A spare block for each active request keeps a newcomer from being preempted at once.
        blocks = self.pool.claim(matched, self._lacking(request) - len(matched), spare=len(self.active))
        if blocks is None:
            return False
        request.blocks, request.computed = blocks, len(matched) * self.block_tokens
        return True

    def _preempt(self, request: Request) -> None:
        self.active.remove(request)
        self._release(request)
        request.state = State.WAITING
        self.waiting.appendleft(request)

    def _advance(self, request: Request, computed: int) -> None:
        for index in range(request.computed // self.block_tokens, computed // self.block_tokens):
            self.pool.publish(request.blocks[index], self._hashes(request)[index])
        request.computed = computed

    def _release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.blocks, request.computed = [], 0

    def _lacking(self, request: Request) -> int:
        return blocks_for(len(request.tokens), self.block_tokens) - len(request.blocks)

    def _hashes(self, request: Request) -> list[bytes]:
        unhashed = request.tokens[len(request.hashes) * self.block_tokens :]
        parent = request.hashes[-1] if request.hashes else request.salt
        request.hashes += block_hashes(unhashed, self.block_tokens, parent)
        return request.hashes
