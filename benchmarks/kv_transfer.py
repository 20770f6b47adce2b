"""KV from a prefill process's block pool to a decode worker's, against plain TCP, both on loopback.

The real model computes one long prompt. Each pull then finds it in prefill's prefix cache.
"""

import asyncio
import multiprocessing
import socket
import subprocess
import sys
import time
from itertools import count

import grpc
import uvloop
from ratios import compare

from phasewise_cli.local.child import HOST, free_ports
from phasewise_decode.puller import KvPuller
from phasewise_engine.options import EngineOptions
from phasewise_engine.runner import Runner
from phasewise_engine.serve import load_runner
from phasewise_wire.kv import CHUNK_BYTES
from phasewise_wire.rpc import WorkerClient
from phasewise_wire.worker_pb2 import Commands, Sampling, Submit

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1000 + 4096))
PULLS_A_ROUND = 5


class Decoder:
    """The receiving half of a decode worker, and just enough of a router."""

    def __init__(self, address: str, runner: Runner) -> None:
        self.address, self.runner, self.puller, self.ids = address, runner, KvPuller(), count(1)
        self.blocks = list(range(len(PROMPT) // runner.kv_format.block_tokens))
        self.bytes = len(self.blocks) * runner.kv_format.block_bytes
        self.client = WorkerClient(address)
        self.session: grpc.aio.StreamStreamCall = self.client.session(wait_for_ready=True)

    async def pull_seconds(self) -> float:
        submit = Submit(id=next(self.ids), prompt=PROMPT, sampling=Sampling(max_tokens=2), hold_kv=True)
        await self.session.write(Commands(submits=[submit]))
        while not (await self.session.read()).tokens:
            pass
        header = self.runner.kv_format.header(submit.id, "local", len(PROMPT), 0)
        began = time.perf_counter()
        await self.puller.pull(
            self.address, header, lambda at, data: self.runner.write_blocks(self.blocks[at], data)
        )
        return time.perf_counter() - began


def send_over_tcp(listener: socket.socket, size: int) -> None:
    """The best that TCP can do: one buffer, sent over and over."""
    connection, chunk = listener.accept()[0], memoryview(b"x" * CHUNK_BYTES)
    while connection.recv(1):
        for start in range(0, size, CHUNK_BYTES):
            connection.sendall(chunk[: size - start])


def tcp_seconds(connection: socket.socket, size: int) -> float:
    buffer, began = bytearray(CHUNK_BYTES), time.perf_counter()
    connection.sendall(b"?")
    while size:
        size -= connection.recv_into(buffer)
    return time.perf_counter() - began


def measure(address: str, loop: asyncio.Runner) -> bool:
    async def connect() -> Decoder:
        return Decoder(address, await load_runner(EngineOptions(model=MODEL, dtype="bfloat16", device="cpu")))

    decoder = loop.run(connect())
    listener = socket.create_server((HOST, 0))
    multiprocessing.get_context("spawn").Process(
        target=send_over_tcp, args=(listener, decoder.bytes), daemon=True
    ).start()
    megabytes = PULLS_A_ROUND * decoder.bytes / 1e6
    with socket.create_connection(listener.getsockname()) as connection:
        passed = compare(
            f"KV transfer of {decoder.bytes / 1e6:.0f} MB against plain TCP",
            "MB/s",
            lambda: megabytes / sum(loop.run(decoder.pull_seconds()) for _ in range(PULLS_A_ROUND)),
            lambda: megabytes / sum(tcp_seconds(connection, decoder.bytes) for _ in range(PULLS_A_ROUND)),
            0.3,
        )
    loop.run(decoder.client.channel.close())
    loop.run(decoder.puller.close())
    return passed


def main() -> bool:
    port, metrics_port = free_ports(2)
    flags = [f"--model={MODEL}", "--dtype=bfloat16", "--device=cpu", f"--host={HOST}", f"--port={port}"]
    command = [sys.executable, "-m", "phasewise_cli", "prefill", *flags, f"--metrics-port={metrics_port}"]
    with subprocess.Popen(command) as prefill, asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        try:
            return measure(f"{HOST}:{port}", loop)
        finally:
            prefill.kill()


if __name__ == "__main__":
    sys.exit(not main())
