"""The gRPC methods of a worker, and the settings of both ends."""

from collections.abc import Callable
from typing import Any

import grpc

from phasewise_wire.roles import StartupError
from phasewise_wire.worker_pb2 import Commands, DescribeRequest, Description, KvHeader, Report

HEARTBEAT_S = 1.0
_SERVICE = "phasewise.v1.Worker"
_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),  # a tokenizer, or one block of a large model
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


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class WorkerClient:
    def __init__(self, address: str) -> None:
        self.channel = grpc.aio.insecure_channel(address, options=_OPTIONS + _CLIENT_OPTIONS)
        self.describe = self.channel.unary_unary(
            f"/{_SERVICE}/Describe", DescribeRequest.SerializeToString, Description.FromString
        )
        self.session: grpc.aio.StreamStreamMultiCallable[Commands, Report] = self.channel.stream_stream(
            f"/{_SERVICE}/Session", Commands.SerializeToString, Report.FromString
        )
        self.pull_kv: grpc.aio.UnaryStreamMultiCallable[KvHeader, bytes] = self.channel.unary_stream(
            f"/{_SERVICE}/PullKv", KvHeader.SerializeToString
        )


async def start_worker_server(
    address: str,
    describe: Callable[..., Any],
    session: Callable[..., Any],
    pull_kv: Callable[..., Any],
) -> tuple[grpc.aio.Server, int]:
    """Start serving, and return the server and its port."""
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Describe": grpc.unary_unary_rpc_method_handler(
            describe, DescribeRequest.FromString, Description.SerializeToString
        ),
        "Session": grpc.stream_stream_rpc_method_handler(
            session, Commands.FromString, Report.SerializeToString
        ),
        "PullKv": grpc.unary_stream_rpc_method_handler(pull_kv, KvHeader.FromString),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, methods)],
        options=_OPTIONS + _SERVER_OPTIONS,
    )
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: is the port in use?") from None
    await server.start()
    return server, port
