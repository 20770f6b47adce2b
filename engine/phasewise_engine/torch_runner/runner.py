"""The torch runner: loads a model, and runs one forward pass a step."""

import asyncio
import logging
from concurrent.futures import Executor
from itertools import accumulate

import torch
from torch import Tensor

from phasewise_engine import checkpoint
from phasewise_engine.options import EngineOptions
from phasewise_engine.runner import ModelCard, context_limit
from phasewise_engine.scheduler import Chunk
from phasewise_engine.sources import runnable_model
from phasewise_engine.torch_runner import hardware
from phasewise_engine.torch_runner.attention import PagedAttention
from phasewise_engine.torch_runner.cache import KvCache, kv_format
from phasewise_engine.torch_runner.model import Llama
from phasewise_engine.torch_runner.sampling import sample
from phasewise_engine.torch_runner.weights import Weights
from phasewise_wire.roles import StartupError
from phasewise_wire.tokens import blocks_for

log = logging.getLogger(__name__)


class TorchRunner:
    def __init__(self, options: EngineOptions, thread: Executor) -> None:
        self._thread = thread
        model, folder = runnable_model(options.model, options.model_revision)
        tokenizer = checkpoint.tokenizer_files(folder)
        device = hardware.choose_device(options.device)
        dtype = hardware.choose_dtype(options.dtype, device)
        torch.set_num_threads(options.threads or hardware.usable_cpus())
        log.info("loading %s on %s in %s, with %d threads", folder, device, dtype, torch.get_num_threads())

        size = options.block_tokens
        self.kv_format = kv_format(model, dtype, size)
        try:
            self._model = Llama(model, Weights(folder, device, dtype))
            tokens = options.kv_cache_tokens or hardware.default_kv_tokens(
                device, self.kv_format.block_bytes // size
            )
            self.total_blocks = blocks_for(tokens, size)
            limit = context_limit(options.max_model_len, model.max_positions, self.total_blocks * size)
            self._cache = KvCache(model, self.total_blocks, size, device, dtype)
        except (torch.OutOfMemoryError, OSError) as error:
            raise StartupError(f"the model and its KV cache do not fit in {device} memory: {error}") from None
        self._window = model.sliding_window
        self.card = ModelCard(limit, model.vocab_size, checkpoint.eos_tokens(folder), tokenizer)
        self._eos_tokens = [token for token in self.card.eos_tokens if 0 <= token < model.vocab_size]

    async def step(self, chunks: list[Chunk]) -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._step, chunks)

    def read_blocks(self, blocks: list[int]) -> bytes:
        return self._cache.read(blocks)

    def write_blocks(self, blocks: list[int], data: bytes) -> None:
        self._cache.write(blocks, data)

    async def pace_transfer(self, blocks: int) -> None:
        """A real link sets its own pace."""

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk]) -> Tensor | None:
        """Run the forward pass. The result has a row for each chunk that samples, if any does."""
        attention = PagedAttention(chunks, self._cache, self._window)
        hidden = self._model.hidden_states([token for chunk in chunks for token in chunk.tokens], attention)
        ends = accumulate(chunk.size for chunk in chunks)
        rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
        return self._model.logits(hidden[rows]) if rows else None

    @torch.inference_mode()
    def _step(self, chunks: list[Chunk]) -> list[int]:
        logits = self.logits(chunks)
        return [] if logits is None else sample(logits, [c for c in chunks if c.samples], self._eos_tokens)
