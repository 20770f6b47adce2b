"""A rank's cache, as transfers use it."""

from concurrent.futures import Executor, ThreadPoolExecutor

from phasewise_engine.torch_runner.cache import KvCache


class CacheStore:
    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self.heads, self.head_bytes, self.total_blocks = cache.heads, cache.head_bytes, cache.blocks - 1
        self.copier: Executor | None = ThreadPoolExecutor(1, "kv") if cache.data.is_cuda else None

    def read_blocks(self, blocks: list[int], heads: range | None = None) -> bytes:
        return self._cache.read(blocks, heads)

    def write_blocks(self, blocks: list[int], data: bytes, heads: range | None = None) -> None:
        self._cache.write(blocks, data, heads)
