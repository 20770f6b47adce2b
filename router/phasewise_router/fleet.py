"""Finds the service's workers, and keeps a link to each."""

import asyncio
import logging
import random
import socket
from collections.abc import Callable

import grpc

from phasewise_router.dispatch import Dispatcher, QueuePolicy
from phasewise_router.link import Link
from phasewise_router.revision import Revision
from phasewise_wire.roles import Role
from phasewise_wire.rpc import WorkerClient, join_address
from phasewise_wire.settings import RouterSettings
from phasewise_wire.worker_pb2 import DescribeRequest, Description

log = logging.getLogger(__name__)

_RESYNC_S = 0.5
_LOOKUP_TIMEOUT_S = 3.0
_DESCRIBE_TIMEOUT_S = 10.0


class Fleet:
    """Addresses come from DNS. Whether a worker is usable comes only from the worker itself."""

    def __init__(self, service: str, settings: Callable[[], RouterSettings], policy: QueuePolicy) -> None:
        self._service = service
        self._settings, self._policy = settings, policy
        self._revisions: dict[str, Revision] = {}
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._learning = asyncio.Lock()
        self._joined = asyncio.Event()
        self._has_been_whole = False

    @property
    def wakes(self) -> bool:
        """Whether a request that finds no worker will bring one."""
        return Role.DECODE in self._settings().idle_pools

    def pick(self) -> Revision | None:
        """A revision for a new request, in proportion to its whole pairs, or else to its decode workers."""
        revisions = list(self._revisions.values())
        weights = [revision.pairs for revision in revisions]
        # A service that is still starting waits for prefill, or its first requests would all go to decode.
        if not any(weights) and (self._has_been_whole or Role.PREFILL in self._settings().idle_pools):
            weights = [revision.staying(Role.DECODE) for revision in revisions]
        return random.choices(revisions, weights)[0] if any(weights) else None

    async def woken(self) -> Revision:
        while not (revision := self.pick()):
            await self._joined.wait()
        return revision

    def queued(self, role: Role) -> int:
        return sum(revision.dispatcher.queued(role) for revision in self._revisions.values())

    def workers(self, role: Role) -> int:
        return sum(len(revision.links[role]) for revision in self._revisions.values())

    async def run(self) -> None:
        """A link lasts as long as its stream, whatever DNS says, so a draining worker can finish."""
        try:
            while True:
                self._connections = {a: task for a, task in self._connections.items() if not task.done()}
                self._revisions = {name: each for name, each in self._revisions.items() if not each.idle}
                for addresses in await asyncio.gather(*map(_resolve, self._settings().workers)):
                    for address in addresses - self._connections.keys():
                        self._connections[address] = asyncio.create_task(self._connect(address))
                await asyncio.sleep(_RESYNC_S)
        finally:
            for task in self._connections.values():
                task.cancel()
            await asyncio.gather(*self._connections.values(), return_exceptions=True)

    async def _connect(self, address: str) -> None:
        client = WorkerClient(address)
        try:
            description = await client.describe(DescribeRequest(), timeout=_DESCRIBE_TIMEOUT_S)
            if description.service == self._service:  # else a stale address now has another's pod
                await self._use(Link(address, description), await self._revision(description, client), client)
        except (grpc.aio.AioRpcError, TimeoutError):
            pass  # the worker is still loading, or has gone
        except Exception:
            log.exception("cannot use the worker at %s", address)
            await asyncio.sleep(_DESCRIBE_TIMEOUT_S)
        finally:
            await client.channel.close()

    async def _revision(self, description: Description, client: WorkerClient) -> Revision:
        async with self._learning:
            if description.revision not in self._revisions:
                full = await client.describe(
                    DescribeRequest(with_tokenizer=True), timeout=_DESCRIBE_TIMEOUT_S
                )
                revision = await asyncio.to_thread(Revision, full, Dispatcher(self._policy, self._settings))
                self._revisions[description.revision] = revision
            return self._revisions[description.revision]

    async def _use(self, link: Link, revision: Revision, client: WorkerClient) -> None:
        log.info("connected to the %s worker at %s", link.role, link.address)
        revision.add(link)
        self._has_been_whole |= revision.pairs > 0
        self._joined.set()
        self._joined.clear()
        try:
            await link.run(client, revision.dispatch)
        finally:
            log.info("disconnected from the %s worker at %s", link.role, link.address)
            revision.remove(link)


async def _resolve(name_and_port: str) -> set[str]:
    name, _, port = name_and_port.rpartition(":")
    lookup = asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    try:
        return {
            join_address(str(found[4][0]), int(port))
            for found in await asyncio.wait_for(lookup, _LOOKUP_TIMEOUT_S)
        }
    except OSError:  # a pool with no pods has no name
        return set()
