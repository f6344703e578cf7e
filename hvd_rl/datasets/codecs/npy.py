"""An array in NumPy's `.npy` format, read front to back from a stream that may be inflating it."""

import math
from typing import IO

import numpy as np

from hvd_rl.datasets.guards import NotNumbers, Unreadable, require_memory

_BLOCK_BYTES = 4 << 20
_HEADER_LIMIT_BYTES = 10_000
_MOST_INFLATION = 1100  # deflate cannot shrink data by more than 1032 times


class NpyStream:
    """`stored_bytes` is the room that the array takes on disk, which bounds what its header may claim."""

    def __init__(self, stream: IO[bytes], name: str, stored_bytes: int) -> None:
        self._stream, self.name = stream, name
        major, _ = np.lib.format.read_magic(stream)
        if major > 1:
            start = stream.tell()
            if int.from_bytes(stream.read(4), "little") > _HEADER_LIMIT_BYTES:
                raise Unreadable(f"{name} has a damaged header.")
            stream.seek(start)
        read_header = (
            np.lib.format.read_array_header_2_0 if major > 1 else np.lib.format.read_array_header_1_0
        )
        self.shape, self.fortran, self.dtype = read_header(stream)
        if self.dtype.kind not in "biuf":
            raise NotNumbers(f"{name} holds {self.dtype.name} values; only arrays of numbers are read.")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or self.nbytes > stored_bytes * _MOST_INFLATION:
            raise Unreadable(f"{name} claims the shape {list(self.shape)}, more than the file can hold.")
        self.offset = stream.tell()

    def whole(self) -> np.ndarray:
        array = self._read(self.shape[::-1]).T if self.fortran else self._read(self.shape)
        self.finish()
        return array

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Going back costs inflating the stream again from its start."""
        if self.fortran:
            raise Unreadable(f"{self.name} is in Fortran order, so it cannot be read row by row.")
        self._skip_to(self.offset + rows.start * (self.nbytes // self.shape[0]))
        return self._read((rows.stop - rows.start, *self.shape[1:]))

    def finish(self) -> None:
        """The container compares its checksum only at the end."""
        self._skip_to(self.offset + self.nbytes)
        if self._stream.read(1):
            raise Unreadable(f"{self.name} is longer than its shape {list(self.shape)}.")

    def _skip_to(self, position: int) -> None:
        if position < self._stream.tell():
            self._stream.seek(0)
        while (left := position - self._stream.tell()) > 0:
            self._block(left)

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = np.empty(require_memory(self.name, shape, self.dtype.itemsize), np.uint8)
        filled = 0
        while filled < len(data):
            block = self._block(len(data) - filled)
            data[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
        return data.view(self.dtype).reshape(shape)

    def _block(self, most: int) -> bytes:
        if not (block := self._stream.read(min(most, _BLOCK_BYTES))):
            raise Unreadable(f"{self.name} is cut short: it holds less than its shape {list(self.shape)}.")
        return block
