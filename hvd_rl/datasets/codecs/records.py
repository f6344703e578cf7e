"""Reads single records from the two containers of TFDS shards, TFRecord and ArrayRecord."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from hvd_rl.datasets.guards import Unreadable, require_memory

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_CHECKSUM = struct.Struct("<I")


class _Record(NamedTuple):
    offset: int
    length: int


def _checksum(data: bytes) -> int:
    """Returns the masked CRC-32C that TFRecord files use."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class TFRecordShard:
    """A TFRecord file. Opening reads only the records' headers. `cut_short` says that the file ends inside a record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: list[_Record] = []
        size = path.stat().st_size
        offset = 0
        with path.open("rb", buffering=0) as stream:
            while len(header := stream.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    raise Unreadable(
                        f"record {len(self)} fails its checksum: "
                        "the file is damaged, or is not an uncompressed TFRecord."
                    )
                end = offset + _HEADER.size + length + _CHECKSUM.size
                if end > size:
                    break
                self._records.append(_Record(offset + _HEADER.size, length))
                offset = stream.seek(end)
        self.cut_short = offset != size

    def __len__(self) -> int:
        return len(self._records)

    def read(self, index: int) -> bytes:
        offset, length = self._records[index]
        require_memory("the record", [length])
        with self.path.open("rb") as stream:
            stream.seek(offset)
            payload = stream.read(length)
            if stream.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(payload)):
                raise Unreadable("fails its checksum: the file is damaged.")
        return payload


class ArrayRecordShard:
    """An ArrayRecord file, which is open only while a record is read."""

    cut_short = False  # the index is at the end, so a short file does not open

    def __init__(self, path: Path) -> None:
        self.path = path
        reader = self._open()
        self._count: int = reader.num_records()
        reader.close()

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> bytes:
        reader = self._open()
        payload: bytes = reader.read([index])[0]
        reader.close()
        return payload

    def _open(self) -> Any:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ModuleNotFoundError:
            raise Unreadable("reading it needs array-record: pip install array-record") from None
        reader = ArrayRecordReader(str(self.path), "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            reader.close()  # raises the reason
            raise Unreadable("is damaged, or is not an ArrayRecord file.")
        return reader


Shard = TFRecordShard | ArrayRecordShard
