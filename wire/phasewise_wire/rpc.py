"""The gRPC methods of a worker, and the settings of both ends."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import grpc

from phasewise_wire.access import Access
from phasewise_wire.roles import StartupError
from phasewise_wire.worker_pb2 import (
    Commands,
    DescribeRequest,
    Description,
    KvDone,
    KvFetch,
    KvHeader,
    KvKeep,
    KvRead,
    Report,
)

HEARTBEAT_S = 1.0
_SERVICE = "phasewise.v1.Worker"
_CREDENTIAL = "phasewise-credential"
_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),  # a tokenizer, or one block of a large model
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for the model hub must not carry pod traffic
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's backoff
    ("grpc.enable_retries", 0),
]
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two workers could share a port silently
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
_METHODS: dict[str, tuple[Callable[..., Any], ...]] = {
    "Describe": (
        grpc.unary_unary_rpc_method_handler,
        DescribeRequest.FromString,
        Description.SerializeToString,
    ),
    "Session": (grpc.stream_stream_rpc_method_handler, Commands.FromString, Report.SerializeToString),
    "PullKv": (grpc.unary_stream_rpc_method_handler, KvHeader.FromString),
    "ReadKv": (grpc.unary_stream_rpc_method_handler, KvRead.FromString),
    "KeepKv": (grpc.unary_unary_rpc_method_handler, KvKeep.FromString, KvDone.SerializeToString),
    "FetchKv": (grpc.unary_unary_rpc_method_handler, KvFetch.FromString, KvDone.SerializeToString),
}


class WorkerClient:
    def __init__(self, address: str, access: Access | None = None, tls: bool | None = None) -> None:
        self._access = access = access or Access()
        options: list[tuple[str, Any]] = _OPTIONS + _CLIENT_OPTIONS
        if access.transports[0] if tls is None else tls:
            options.append(("grpc.ssl_target_name_override", access.tls_name))
            trust = grpc.ssl_channel_credentials(access.authorities())
            self.channel = grpc.aio.secure_channel(address, trust, options)
        else:
            self.channel = grpc.aio.insecure_channel(address, options)
        self._describe = self.channel.unary_unary(
            f"/{_SERVICE}/Describe", DescribeRequest.SerializeToString, Description.FromString
        )
        self._session: grpc.aio.StreamStreamMultiCallable[Commands, Report] = self.channel.stream_stream(
            f"/{_SERVICE}/Session", Commands.SerializeToString, Report.FromString
        )
        self._pull_kv: grpc.aio.UnaryStreamMultiCallable[KvHeader, bytes] = self.channel.unary_stream(
            f"/{_SERVICE}/PullKv", KvHeader.SerializeToString
        )
        self._read_kv: grpc.aio.UnaryStreamMultiCallable[KvRead, bytes] = self.channel.unary_stream(
            f"/{_SERVICE}/ReadKv", KvRead.SerializeToString
        )
        self._keep_kv = self.channel.unary_unary(
            f"/{_SERVICE}/KeepKv", KvKeep.SerializeToString, KvDone.FromString
        )
        self._fetch_kv = self.channel.unary_unary(
            f"/{_SERVICE}/FetchKv", KvFetch.SerializeToString, KvDone.FromString
        )

    async def describe(self, asked: DescribeRequest, timeout: float | None = None) -> Description:
        return await self._describe(asked, timeout=timeout, metadata=self._metadata())

    def session(self, wait_for_ready: bool = False) -> grpc.aio.StreamStreamCall[Commands, Report]:
        return self._session(metadata=self._metadata(), wait_for_ready=wait_for_ready)

    def pull_kv(self, expected: KvHeader) -> grpc.aio.UnaryStreamCall[KvHeader, bytes]:
        return self._pull_kv(expected, metadata=self._metadata())

    def read_kv(self, asked: KvRead) -> grpc.aio.UnaryStreamCall[KvRead, bytes]:
        return self._read_kv(asked, metadata=self._metadata())

    async def keep_kv(self, keep: KvKeep, timeout: float) -> None:
        await self._keep_kv(keep, timeout=timeout, metadata=self._metadata())

    async def fetch_kv(self, order: KvFetch) -> None:
        """It has no deadline: the rank's own reads have, and its blocks are not free until it has ended."""
        await self._fetch_kv(order, metadata=self._metadata())

    def _metadata(self) -> grpc.aio.Metadata:
        return grpc.aio.Metadata((_CREDENTIAL, self._access.credential()))


async def start_server(
    address: str, handlers: Mapping[str, Callable[..., Any]], access: Access | None = None
) -> tuple[grpc.aio.Server, int]:
    """Start serving the methods that `handlers` names, and return the server and its port."""
    access = access or Access()
    access.credential()  # so that a missing file stops the start, and not each call
    methods = {name: _METHODS[name][0](handler, *_METHODS[name][1:]) for name, handler in handlers.items()}
    server = grpc.aio.server(handlers=[_Guard(methods, access)], options=_OPTIONS + _SERVER_OPTIONS)
    try:
        if access.tls_dirs:
            port = server.add_secure_port(address, _renewed_certificate(access))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: is the port in use?") from None
    await server.start()
    return server, port


class _Guard(grpc.GenericRpcHandler):
    """Without the credential, a call gets a handler that refuses it, and none of its messages is read."""

    def __init__(self, methods: "dict[str, grpc.RpcMethodHandler[Any, Any]]", access: Access) -> None:
        self._methods = {f"/{_SERVICE}/{name}": handler for name, handler in methods.items()}
        self._access = access

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if self._access.accepts(str(dict(details.invocation_metadata).get(_CREDENTIAL, ""))):
            return self._methods.get(details.method)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call lacks this service's credential")


def _renewed_certificate(access: Access) -> grpc.ServerCredentials:
    access.authorities()  # decode needs them for its pulls
    in_use = access.key_pair()

    def if_changed() -> Any:
        nonlocal in_use
        with suppress(StartupError):  # the certificate in use is better than none
            if (pair := access.key_pair()) != in_use:
                in_use = pair
                return grpc.ssl_server_certificate_configuration([pair])
        return None

    first = grpc.ssl_server_certificate_configuration([in_use])
    return grpc.dynamic_ssl_server_credentials(first, if_changed)
