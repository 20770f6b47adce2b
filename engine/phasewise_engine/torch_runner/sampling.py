"""Turns logits into tokens."""

import torch
from torch import Tensor

from phasewise_engine.draws import draw_uniform
from phasewise_engine.scheduler import Chunk
from phasewise_wire.worker_pb2 import Sampling

_GREEDY_BELOW = 1e-5
_LIKELY_NUCLEUS = 256


def sample(logits: Tensor, chunks: list[Chunk], eos_tokens: list[int]) -> list[int]:
    """One token for each row of `logits`, which is changed in place."""
    for row, chunk in enumerate(chunks):
        if chunk.end - chunk.request.prompt_len < chunk.request.sampling.min_tokens:
            logits[row, eos_tokens] = -torch.inf
    tokens = logits.argmax(-1)
    for row, chunk in enumerate(chunks):
        sampling = chunk.request.sampling
        if sampling.temperature >= _GREEDY_BELOW:
            tokens[row] = draw_token(logits[row], sampling, draw_uniform(sampling.seed, chunk.end))
    return tokens.tolist()


def draw_token(logits: Tensor, sampling: Sampling, uniform: float) -> Tensor:
    """Apply temperature, top_k and top_p in that order, and pick by the cumulative distribution."""
    logits = logits / sampling.temperature
    ids = None
    if 0 < sampling.top_k < len(logits):
        logits, ids = logits.topk(sampling.top_k)
    probabilities = logits.softmax(-1)
    if sampling.top_p < 1:
        # Sorting the whole vocabulary is slow, and seldom needed.
        best, order = probabilities.topk(min(_LIKELY_NUCLEUS, len(probabilities)))
        if best.sum() < sampling.top_p:
            best, order = probabilities.sort(descending=True)
        kept = int((best.cumsum(0) < sampling.top_p).sum()) + 1
        probabilities, ids = best[:kept], order if ids is None else ids[order]
    cumulative = probabilities.cumsum(0, dtype=torch.float64)
    index = torch.searchsorted(cumulative, cumulative[-1] * uniform, right=True).clamp(
        max=len(cumulative) - 1
    )
    return index if ids is None else ids[index]
