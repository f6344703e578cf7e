"""Memory for gathered observations, which TensorFlow takes without a copy and which is then used again.

TensorFlow copies an array that is not aligned, and fresh memory costs page faults. For a large Atari batch,
each takes longer than the gather itself.
"""

import math
import weakref
from collections import defaultdict

import numpy as np

_ALIGNMENT = 64


class Buffers:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`. Its memory is handed out again only once no array or tensor refers to it."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        try:
            memory = free.pop()  # in one step, since several threads may ask
        except IndexError:
            memory = _aligned(size)
        # Its base is no array, so NumPy makes every view of it keep this very object alive.
        owner = np.frombuffer(memory, dtype)
        weakref.finalize(owner, free.append, memory)
        return owner.reshape(shape)


def _aligned(size: int) -> memoryview:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].data
