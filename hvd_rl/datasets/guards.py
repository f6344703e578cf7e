"""Turns whatever a damaged file does to a decoder into one message, and bounds what a header may claim."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from hvd_rl.cluster.host import free_memory_bytes
from hvd_rl.errors import InputError, ReportedError

# Asking the system for its free memory costs more than reading a small episode.
_ALWAYS_FITS_BYTES = 64 << 20
# Parsed JSON takes many times the memory of its text.
_MOST_JSON_BYTES = 256 << 20
MOST_NESTING = 32
TOO_DEEP = f"is nested more than {MOST_NESTING} deep, the limit for a record."


class Unreadable(Exception):
    """The cause of a refusal. The enclosing `reading` block says where."""


class NotNumbers(Unreadable):
    """An array holds text or objects."""


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turns any error inside the block into an InputError that begins with `place`."""
    try:
        yield
    except ReportedError:
        raise
    except Unreadable as error:
        raise InputError(f"{place}: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: {TOO_DEEP}") from None
    except MemoryError:
        raise InputError(f"{place}: does not fit in memory, or is damaged.") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{error.filename or place}: cannot be read: {error.strerror}.") from None
    # zlib, HDF5, Arrow, Pillow, protobuf and pickle share no base class for bad input.
    except Exception as error:
        raise InputError(f"{place}: is damaged or cut short: {_cause_of(error)}.") from error


def _cause_of(error: Exception) -> str:
    """Returns a library's error as one short, printable line. It may quote the damaged bytes."""
    if isinstance(error, KeyError):
        return _printable(f"{error} is missing")
    return _printable(str(error) or type(error).__name__)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:300]).rstrip(". ")


def require_memory(what: str, shape: Iterable[int], item_bytes: int = 1) -> int:
    """Returns the bytes of an array that a header describes. Refuses one that this host cannot hold."""
    sizes = [int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise Unreadable(f"{what} claims the impossible shape {sizes}.")
    needed = math.prod(sizes) * item_bytes
    if needed > _ALWAYS_FITS_BYTES:
        free = free_memory_bytes()
        if needed > free:
            raise Unreadable(
                f"{what} claims {needed / 1e9:,.1f} GB, and this host has {free / 1e9:,.1f} GB free."
            )
    return needed


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a dataset's file of metadata."""
    with reading(file):
        if file.stat().st_size > _MOST_JSON_BYTES:
            raise Unreadable(
                f"is larger than {_MOST_JSON_BYTES >> 20} MiB, so it is not a dataset's metadata."
            )
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict) or not content:
            raise Unreadable("is not the JSON object that it should be.")
        return content


def json_lines(stream: BinaryIO) -> Iterator[bytes]:
    """Yields the stream's lines, and refuses one that is too long to parse."""
    for number, line in enumerate(iter(lambda: stream.readline(_MOST_JSON_BYTES + 1), b""), 1):
        if len(line) > _MOST_JSON_BYTES:
            raise Unreadable(
                f"line {number} is longer than {_MOST_JSON_BYTES >> 20} MiB. Write one step, or one smaller "
                "batch of steps, on each line."
            )
        yield line


def listing(names: Iterable[object], most: int = 12) -> str:
    """Returns the names as a list for a message, cut to a readable length."""
    texts = [str(name)[:60] for name in names]
    shown = ", ".join(text if text.isprintable() else repr(text) for text in texts[:most])
    if len(texts) > most:
        return f"{shown} and {len(texts) - most:,} more"
    return shown or "none"
