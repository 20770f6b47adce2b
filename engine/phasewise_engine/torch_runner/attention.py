"""Attention over the paged cache, for a batch that mixes prompt chunks with single tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from phasewise_engine.scheduler import Chunk
from phasewise_engine.torch_runner.cache import KvCache
from phasewise_wire.tokens import blocks_for

_GROUP_TOKENS = 65_536  # bounds the copy of the cache that one call makes


@dataclass
class _Span:
    """Several tokens of one request."""

    rows: slice
    blocks: Tensor | None  # None when the span is its own whole context
    mask: Tensor | None


@dataclass
class _Group:
    """One token each of requests with similar lengths, padded to the longest."""

    rows: Tensor
    blocks: Tensor
    mask: Tensor


class PagedAttention:
    """Works out one step's indexes and masks once, for all layers to use."""

    def __init__(self, chunks: list[Chunk], cache: KvCache, window: int | None) -> None:
        self._cache, self._window = cache, window
        self._device, self._dtype = cache.layers[0][0].device, cache.layers[0][0].dtype
        size = cache.block_tokens
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        self.positions = self._tensor(positions)
        self._offsets = self.positions % size
        self._blocks = self._tensor(
            [c.request.blocks[p // size] for c in chunks for p in range(c.start, c.end)]
        )
        self._spans, singles, row = [], [], 0
        for chunk in chunks:
            if chunk.size == 1:
                singles.append((row, chunk))
            else:
                self._spans.append(self._span(row, chunk))
            row += chunk.size
        self._groups = [self._group(members) for members in _by_length(singles)]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v, and attend. Each is [tokens, heads, head_dim]; the result joins the heads."""
        keys, values = self._cache.layers[layer]
        keys[self._blocks, self._offsets] = k
        values[self._blocks, self._offsets] = v
        q = q.unflatten(1, (k.shape[1], -1))  # [tokens, kv_heads, queries of each, head_dim]
        out = q.new_empty(q.shape)
        for span in self._spans:
            if span.blocks is None:
                context = [k[span.rows], v[span.rows]]
            else:
                context = [side.index_select(0, span.blocks).flatten(0, 1) for side in (keys, values)]
            shared_k, shared_v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[2], -1, -1) for x in context)
            out[span.rows] = scaled_dot_product_attention(
                q[span.rows].permute(1, 2, 0, 3), shared_k, shared_v, span.mask, is_causal=span.mask is None
            ).permute(2, 0, 1, 3)
        for group in self._groups:
            group_k, group_v = (
                side.index_select(0, group.blocks).view(len(group.rows), -1, *k.shape[1:]).transpose(1, 2)
                for side in (keys, values)
            )
            # The queries that share a KV head stand in the place of tokens, so KV is read once.
            out[group.rows] = scaled_dot_product_attention(q[group.rows], group_k, group_v, group.mask)
        return out.flatten(1)

    def _span(self, row: int, chunk: Chunk) -> _Span:
        rows = slice(row, row + chunk.size)
        if chunk.start == 0 and chunk.end <= (self._window or chunk.end):
            return _Span(rows, None, None)
        # is_causal aligns its mask to the upper left, which is wrong once there is earlier context.
        blocks = self._context_blocks(chunk)
        return _Span(rows, self._tensor(blocks), self._mask(self.positions[rows], len(blocks)))

    def _group(self, members: list[tuple[int, Chunk]]) -> _Group:
        tables = [self._context_blocks(chunk) for _, chunk in members]
        width = len(tables[0])
        padded = [block for table in tables for block in table + table[:1] * (width - len(table))]
        rows = self._tensor([row for row, _ in members])
        return _Group(rows, self._tensor(padded), self._mask(self.positions[rows], width)[:, None, None])

    def _context_blocks(self, chunk: Chunk) -> list[int]:
        return chunk.request.blocks[: blocks_for(chunk.end, self._cache.block_tokens)]

    def _mask(self, positions: Tensor, blocks: int) -> Tensor:
        context = torch.arange(blocks * self._cache.block_tokens, device=self._device)
        hidden = context > positions[:, None]
        if self._window:
            hidden |= context <= positions[:, None] - self._window
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _by_length(singles: list[tuple[int, Chunk]]) -> list[list[tuple[int, Chunk]]]:
    """Group longest first, so that one long request does not pad all the others."""
    groups: list[list[tuple[int, Chunk]]] = []
    longest = 0
    for member in sorted(singles, key=lambda single: -single[1].end):
        length = member[1].end
        if not groups or longest > 1.5 * length + 64 or longest * (len(groups[-1]) + 1) > _GROUP_TOKENS:
            groups.append([])
            longest = length
        groups[-1].append(member)
    return groups
