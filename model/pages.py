"""The sampler's account of the KV cache: which blocks each sequence holds, and what is in them.

A full block's keys and values depend only on the tokens up to its end. So it is filed under a
hash of those tokens, and any sequence that starts with them takes it instead of computing it:
a dialogue's next turn, another question under the same system prompt, an evicted sequence.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

BLOCK_SIZE = 16  # tokens
SMALL_CACHE_BYTES = 2**30  # all that a cache takes, unless it is on CUDA


class Pages:
    """A block is free once no slot holds it, but its content is on offer until it is taken."""

    def __init__(self, slots: int, width: int, capacity: int, reuse: bool) -> None:
        self.capacity, self._reuse = capacity, reuse
        self.tables = np.zeros((slots, width), np.int64)  # 0 is the padding block
        self.counts = np.zeros(slots, np.int64)
        self.free = OrderedDict.fromkeys(range(1, capacity + 1))  # the least useful first
        self._holders = np.zeros(capacity + 1, np.int64)
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The blocks that hold the start of `tokens`. The last is left, to give the next logits."""
        found = []
        for key in self._keys(tokens[:-1]):
            if key not in self._blocks:
                break
            found.append(self._blocks[key])
        return found

    def remember(self, slot: int, tokens: Sequence[int]) -> None:
        """File the slot's full blocks, which hold `tokens`."""
        for key, block in zip(self._keys(tokens), self.tables[slot].tolist(), strict=False):
            if key not in self._blocks:
                self._blocks[key], self._hashes[block] = block, key

    def forget(self) -> None:
        self._blocks, self._hashes = {}, {}

    def cost(self, tokens: int, shared: Sequence[int]) -> int:
        """The free blocks that a new sequence takes, if it starts with the `shared` ones."""
        return blocks_for(tokens) - sum(block not in self.free for block in shared)

    def share(self, slot: int, blocks: list[int]) -> None:
        self.tables[slot, : len(blocks)], self.counts[slot] = blocks, len(blocks)
        self._holders[blocks] += 1
        for block in blocks:
            self.free.pop(block, None)

    def grow(self, slot: int, count: int) -> None:
        blocks = [self.free.popitem(last=False)[0] for _ in range(count - self.counts[slot])]
        self.tables[slot, self.counts[slot] : count], self.counts[slot] = blocks, count
        self._holders[blocks] = 1
        for block in self._hashes.keys() & blocks:
            del self._blocks[self._hashes.pop(block)]

    def release(self, slot: int) -> None:
        blocks = self.tables[slot, : self.counts[slot]][::-1]  # an end is no use without its start
        self._holders[blocks] -= 1
        for block in blocks[self._holders[blocks] == 0].tolist():
            self.free[block] = None
            self.free.move_to_end(block, last=block in self._hashes)
        self.tables[slot], self.counts[slot] = 0, 0

    def _keys(self, tokens: Sequence[int]) -> Iterator[bytes]:
        so_far, full = hashlib.sha256(), len(tokens) // BLOCK_SIZE if self._reuse else 0
        for block in np.array(tokens[: full * BLOCK_SIZE], np.int64).reshape(full, BLOCK_SIZE):
            so_far.update(block.tobytes())
            yield so_far.digest()


def blocks_for(tokens: Any) -> Any:
    return -(-tokens // BLOCK_SIZE)


def affordable_bytes(device: torch.device) -> int:
    """On a GPU, most of what is free: the trainer's activations are gone while it samples."""
    if device.type != "cuda":
        return SMALL_CACHE_BYTES
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] * 3 // 4


def is_large(size: int, device: torch.device) -> bool:
    """Whether a cache is worth giving back, though its CUDA graphs must then be captured again."""
    return device.type == "cuda" and size > torch.cuda.get_device_properties().total_memory // 16
