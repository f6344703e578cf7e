"""Reads an array in NumPy's `.npy` format, front to back from a stream that may be inflating it."""

import math
from typing import IO

import numpy as np

from hvd_rl.datasets.guards import NotNumbers, Unreadable, require_memory

_BLOCK_BYTES = 4 << 20
_HEADER_LIMIT_BYTES = 10_000
_MOST_INFLATION = 1100  # deflate cannot shrink data by more than 1032 times


class NpyStream:
    """An array whose header has been read. Its values are read whole, or by slices of rows.

    `stored_bytes` is the room that the array takes on disk, which bounds what its header may claim.
    """

    def __init__(self, stream: IO[bytes], name: str, stored_bytes: int) -> None:
        self._stream = stream
        self.name = name
        self.shape, self.fortran, self.dtype = _read_header(stream, name)
        if self.dtype.kind not in "biuf":
            raise NotNumbers(f"{name} holds {self.dtype.name} values; only arrays of numbers are read.")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or self.nbytes > stored_bytes * _MOST_INFLATION:
            raise Unreadable(f"{name} claims the shape {list(self.shape)}, more than the file can hold.")
        self.offset = stream.tell()  # of the first value

    def whole(self) -> np.ndarray:
        """Reads the array, from a stream that is still at its first value."""
        array = self._read(self.shape[::-1]).T if self.fortran else self._read(self.shape)
        self.finish()
        return array

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Reads these rows. Going back costs inflating the stream again from its start."""
        if self.fortran:
            raise Unreadable(f"{self.name} is in Fortran order, so it cannot be read row by row.")
        row_bytes = self.nbytes // self.shape[0]
        self._skip_to(self.offset + rows.start * row_bytes)
        return self._read((rows.stop - rows.start, *self.shape[1:]))

    def finish(self) -> None:
        """Reads to the end, since only there does the container compare its checksum."""
        self._skip_to(self.offset + self.nbytes)
        if self._stream.read(1):
            raise Unreadable(f"{self.name} is longer than its shape {list(self.shape)}.")

    def _skip_to(self, position: int) -> None:
        if position < self._stream.tell():
            self._stream.seek(0)
        while self._stream.tell() < position:
            self._block(position - self._stream.tell())

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = np.empty(require_memory(self.name, shape, self.dtype.itemsize), np.uint8)
        filled = 0
        while filled < len(data):
            block = self._block(len(data) - filled)
            data[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
        return data.view(self.dtype).reshape(shape)

    def _block(self, most: int) -> bytes:
        block = self._stream.read(min(most, _BLOCK_BYTES))
        if not block:
            raise Unreadable(f"{self.name} is cut short: it holds less than its shape {list(self.shape)}.")
        return block


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the array's shape, whether it is in Fortran order, and its dtype."""
    major_version, _ = np.lib.format.read_magic(stream)
    if major_version <= 1:
        return np.lib.format.read_array_header_1_0(stream)
    # NumPy would read as many bytes as a later version's header claims, up to 4 GB, before checking that.
    start = stream.tell()
    if int.from_bytes(stream.read(4), "little") > _HEADER_LIMIT_BYTES:
        raise Unreadable(f"{name} has a damaged header.")
    stream.seek(start)
    return np.lib.format.read_array_header_2_0(stream)
