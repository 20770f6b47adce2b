"""The memory of the paged KV cache."""

import math
import mmap

import torch
from torch import Tensor

from phasewise_engine.architecture import Architecture
from phasewise_wire.kv import KvFormat


def kv_format(model: Architecture, dtype: torch.dtype, block_tokens: int) -> KvFormat:
    shape = _block_shape(model, block_tokens)
    layout = "layers={},kv={},tokens={},heads={},dim={}".format(*shape)
    name = str(dtype).removeprefix("torch.")
    return KvFormat(layout, name, block_tokens, math.prod(shape) * dtype.itemsize)


def _block_shape(model: Architecture, block_tokens: int) -> tuple[int, ...]:
    return model.layers, 2, block_tokens, model.kv_heads, model.head_dim


class KvCache:
    """A block holds all its layers side by side, so sending one is a single copy.

    It starts as zeros: attention masks the unused end of a block, but a NaN there would still spread.
    """

    def __init__(
        self, model: Architecture, blocks: int, block_tokens: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.block_tokens = block_tokens
        self.format = kv_format(model, dtype, block_tokens)
        size = blocks * self.format.block_bytes
        self._host: memoryview | None = None
        if device.type == "cpu":
            self._host = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))  # costs memory only once used
            raw = torch.frombuffer(self._host, dtype=torch.uint8)
        else:
            raw = torch.zeros(size, dtype=torch.uint8, device=device)
        self._rows = raw.view(blocks, -1)
        data = raw.view(dtype).view(blocks, *_block_shape(model, block_tokens))
        self.layers: list[tuple[Tensor, Tensor]] = [
            (data[:, layer, 0], data[:, layer, 1]) for layer in range(model.layers)
        ]  # keys and values, each [blocks, block_tokens, kv_heads, head_dim]

    def read(self, blocks: list[int]) -> bytes:
        if self._host is None:
            return self._rows[blocks].cpu().numpy().tobytes()
        size = self.format.block_bytes
        return b"".join(self._host[block * size : (block + 1) * size] for block in blocks)

    def write(self, blocks: list[int], data: bytes) -> None:
        if self._host is None:
            rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(len(blocks), -1)
            self._rows[blocks] = rows.to(self._rows.device)
            return
        size, source = self.format.block_bytes, memoryview(data)
        for index, block in enumerate(blocks):
            self._host[block * size : (block + 1) * size] = source[index * size : (index + 1) * size]
