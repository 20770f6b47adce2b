"""The workers of one revision, and the requests that wait for them. KV moves only inside a revision."""

from bisect import insort
from collections.abc import Sequence
from typing import Protocol

from phasewise_router.choice import choose_decode, choose_prefill
from phasewise_router.link import Link
from phasewise_router.prompts import Prompter
from phasewise_wire.roles import POOLS, Role
from phasewise_wire.worker_pb2 import Description


class Ticket(Protocol):
    @property
    def arrived(self) -> float: ...
    @property
    def hashes(self) -> Sequence[bytes]: ...
    def on_assigned(self, link: Link) -> None: ...


class Revision:
    def __init__(self, description: Description) -> None:
        self.prompter = Prompter(description.tokenizer, description.vocab_size)
        self.eos_tokens = frozenset(description.eos_tokens)
        self.simulated = description.simulated
        self.block_tokens = description.block_tokens
        self.max_model_len = description.max_model_len
        self.default_max_tokens = description.default_max_tokens
        self.links: dict[Role, list[Link]] = {role: [] for role in POOLS}
        self.queues: dict[Role, list[Ticket]] = {role: [] for role in POOLS}  # oldest first

    @property
    def pairs(self) -> int:
        """How many whole pairs of workers take new requests."""
        return min(sum(not link.load.draining for link in links) for links in self.links.values())

    @property
    def idle(self) -> bool:
        return not any(self.links.values()) and not any(self.queues.values())

    @property
    def held_up_by_decode(self) -> bool:
        """Whether prefill stands still because its blocks are full of KV that decode has not taken."""
        return any(link.load.stalled for link in self.links[Role.PREFILL])

    def add(self, link: Link) -> None:
        self.links[link.role].append(link)
        # A cache that is sized from free GPU memory can differ between workers.
        self.max_model_len = min(each.max_model_len for links in self.links.values() for each in links)
        if link.role is Role.PREFILL:
            self.block_tokens = link.block_tokens

    def remove(self, link: Link) -> None:
        self.links[link.role].remove(link)
        link.abandon()

    def enqueue(self, role: Role, ticket: Ticket) -> None:
        """A request that comes back from a worker keeps its place."""
        insort(self.queues[role], ticket, key=lambda each: each.arrived)
        self.dispatch(role)

    def withdraw(self, ticket: Ticket) -> None:
        for queue in self.queues.values():
            if ticket in queue:
                queue.remove(ticket)

    def dispatch(self, role: Role) -> None:
        """Hand waiting requests to workers that have room. Draining ones are the last resort."""
        queue = self.queues[role]
        while queue:
            staying = [link for link in self.links[role] if not link.load.draining]
            with_room = [link for link in staying or self.links[role] if link.has_room]
            if not with_room:
                return
            ticket = queue.pop(0)
            link = (
                choose_prefill(with_room, ticket.hashes) if role is Role.PREFILL else choose_decode(with_room)
            )
            self.links[role].remove(link)
            self.links[role].append(link)  # so that equals take turns
            ticket.on_assigned(link)
