"""Computes a shuffle rather than storing it, so that its cost does not grow with the corpus.

It uses no library generator, because a resume must find the same order after an upgrade.
"""

import hashlib

import numpy as np

_ROUNDS = 8
_BLOCK = 4096


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Permutation:
    """Permutes `range(size)` by `key`, with a Feistel network reapplied until it lands in range."""

    def __init__(self, size: int, *key: object) -> None:
        self._size = size
        self._half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
        self._keys = np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * _ROUNDS), "<u8")
        self._block = -1
        self._values: list[int] = []

    def _encrypt(self, x: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = x >> self._half, x & mask
        for key in self._keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        return (left << self._half) | right

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        block, within = divmod(index, _BLOCK)
        if block != self._block:
            first = block * _BLOCK
            x = self._encrypt(np.arange(first, min(first + _BLOCK, self._size), dtype=np.uint64))
            while (outside := x >= self._size).any():
                x[outside] = self._encrypt(x[outside])
            self._block, self._values = block, x.tolist()
        return self._values[within]
