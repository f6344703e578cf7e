"""Reusable memory for gathered observations, aligned so that TensorFlow takes it without a copy.

TensorFlow copies an array that is not aligned, and fresh memory costs page faults. For a large Atari batch,
each takes longer than the gather itself.
"""

import math
import weakref
from collections import defaultdict

import numpy as np

_ALIGNMENT = 64


class AlignedArrayPool:
    """Hands out aligned arrays, and reuses an array's memory once no array or tensor refers to it."""

    def __init__(self) -> None:
        self._free_by_size: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialised array, as `np.empty` does."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free_by_size[size]
        try:
            memory = free.pop()  # without looking first, since another thread may take the last one
        except IndexError:
            memory = _allocate_aligned(size)
        # The base of `owner` is not an array, so NumPy makes every view of it keep `owner` itself alive.
        owner = np.frombuffer(memory, dtype)
        weakref.finalize(owner, free.append, memory)
        return owner.reshape(shape)


def _allocate_aligned(size: int) -> memoryview:
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + size].data
