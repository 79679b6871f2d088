"""Allocation of the KV cache's blocks, and prefix caching. Flags, metrics and kernels call a block a page."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

BLOCK_SIZE = 16
"""Tokens in a block of the KV cache."""


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def root_hash(adapter: int, cache_salt: bytes) -> bytes:
    """The parent hash of a sequence's first block."""
    return hashlib.sha256(adapter.to_bytes(8) + cache_salt).digest()


def hash_block(parent_hash: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent_hash + array("q", tokens).tobytes()).digest()


class BlockPool:
    """Counts references to blocks. A full block can be found by its hash until its memory is needed for another."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_touched = 0
        """Blocks from this number on have never been allocated."""
        self._uncached_free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Free blocks that are in the prefix cache, the least recently used first."""
        self._ref_counts: dict[int, int] = {}
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def is_used(self, block: int) -> bool:
        return block in self._ref_counts

    def acquire(self, block: int) -> int:
        """Adds a reference to the block, and returns it."""
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def allocate(self) -> int:
        """A block to write. One that has been used before comes first, since its memory is already mapped."""
        if self._uncached_free:
            return self.acquire(self._uncached_free.pop())
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self.acquire(self._num_touched - 1)
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return self.acquire(block)

    def release(self, blocks: Sequence[int]) -> None:
        """Drops a reference to each. The last is freed first, so that a prefix is evicted after what follows it."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._uncached_free.append(block)

    def cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def add_to_prefix_cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash and block not in self._hash_by_block:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def reset_prefix_cache(self) -> None:
        self._uncached_free += self._evictable
        self._evictable.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()
