"""KV framing.

Decode sends the header that it expects. Prefill compares it with its own, and answers with its own,
which decode compares in turn. Every later message is a run of whole blocks, as raw bytes: putting
them in a protobuf field would halve the rate.
"""

from dataclasses import dataclass

from google.protobuf.message import DecodeError

from phasewise_wire.tokens import blocks_for
from phasewise_wire.worker_pb2 import KvHeader

CHUNK_BYTES = 1 << 20


class KvMismatchError(Exception):
    """The two sides disagree about the KV, so its bytes must not be used."""


@dataclass(frozen=True)
class KvFormat:
    layout: str
    dtype: str
    block_tokens: int
    block_bytes: int

    @property
    def chunk_blocks(self) -> int:
        return max(1, CHUNK_BYTES // self.block_bytes)

    def header(self, request_id: int, revision: str, prompt_tokens: int, first_block: int) -> KvHeader:
        return KvHeader(
            id=request_id,
            revision=revision,
            layout=self.layout,
            dtype=self.dtype,
            block_tokens=self.block_tokens,
            block_bytes=self.block_bytes,
            prompt_tokens=prompt_tokens,
            first_block=first_block,
        )


def check_headers(prefill: KvHeader, decode: KvHeader) -> None:
    for field in KvHeader.DESCRIPTOR.fields:
        sent, expected = getattr(prefill, field.name), getattr(decode, field.name)
        if sent != expected:
            raise KvMismatchError(f"KV {field.name} differs: prefill has {sent!r}, decode has {expected!r}")


class KvReader:
    """Checks the messages of one transfer, and says where each belongs."""

    def __init__(self, expected: KvHeader) -> None:
        self._expected = expected
        self._header_seen = False
        self._next = expected.first_block
        self._end = blocks_for(expected.prompt_tokens, expected.block_tokens)

    @property
    def complete(self) -> bool:
        return self._header_seen and self._next == self._end

    def feed(self, message: bytes) -> slice | None:
        """The blocks of the prompt that `message` holds, or None for the header."""
        if not self._header_seen:
            try:
                check_headers(KvHeader.FromString(message), self._expected)
            except DecodeError:
                raise KvMismatchError("KV stream does not begin with a header") from None
            self._header_seen = True
            return None
        count, rest = divmod(len(message), self._expected.block_bytes)
        if rest or not 0 < count <= self._end - self._next:
            raise KvMismatchError(
                f"KV length is wrong: got {len(message)} bytes, with {self._end - self._next} blocks "
                f"of {self._expected.block_bytes} bytes to come"
            )
        self._next += count
        return slice(self._next - count, self._next)
