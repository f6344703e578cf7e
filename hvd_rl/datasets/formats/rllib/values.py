"""Decodes RLlib's arrays, which it stores as nested lists, as a packed pickle, or as a msgpack map."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import lz4.frame
import numpy as np

from hvd_rl.datasets.codecs.pickles import ArrayPickles
from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.values import FieldPath, field_of, nested_leaves
from hvd_rl.specs.spaces import ObservationSpec

Nested = dict[FieldPath, np.ndarray]  # the arrays of a run of observations, each [steps, ...]
_MOST_INFLATION = 256  # LZ4's limit
_DEEPEST = 16
_PACKED_START = "BCJN"  # the magic number of an LZ4 frame, in base64
_PICKLES = ArrayPickles()


def unpacked(value: Any) -> Any:
    """Returns the content of a packed value, which is a pickle in an LZ4 frame in base64. Others stay as they are."""
    if not isinstance(value, str | bytes):
        return value
    if value[:4] not in (_PACKED_START, _PACKED_START.encode()):
        raise Unreadable(f"holds the text {value[:20]!r} in place of numbers.")
    frame = base64.b64decode(value)
    size = lz4.frame.get_frame_info(frame)["content_size"]
    if size > len(frame) * _MOST_INFLATION:
        raise Unreadable(f"a packed observation claims {size:,} bytes, more than it can hold.")
    require_memory("a packed observation", [size])
    value = _PICKLES.load(lz4.frame.decompress(frame))
    _require_tree(value, set(), 0)
    return value


def _require_tree(value: Any, seen: set[int], depth: int) -> None:
    """Refuses a value that holds one container twice.

    A pickle can nest one list in the next twice over, and so describe more than any memory holds.
    """
    if isinstance(value, dict | list | tuple) and value:
        if id(value) in seen or depth > _DEEPEST:
            raise Unreadable("a packed observation refers to itself.")
        seen.add(id(value))
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _require_tree(item, seen, depth + 1)


def numpy_value(value: dict[Any, Any]) -> Any:
    """Returns the array or scalar that a msgpack map stands for, and any other map as it is.

    It is msgpack's `object_hook`, so that flags are decoded too: as a map, a false one would count as true.
    """
    if b"nd" not in value:
        return value
    kind = value[b"type"]
    dtype = np.dtype(kind) if isinstance(kind, str) and not value.get(b"kind") else None
    if dtype is None or dtype.kind not in "biuf":
        return None  # `infos` may hold anything
    array = np.frombuffer(value[b"data"], dtype)
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


def from_columns(value: Any, name: str) -> Nested:
    """Decodes values that are already batched: an array, or dicts and tuples of arrays."""
    return {path: _array(leaf, path, name) for path, leaf in nested_leaves(value)}


def _array(values: Any, path: FieldPath, name: str) -> np.ndarray:
    """Returns the values as an array of numbers. Under a key it may be text, which the spec leaves out."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise Unreadable(f"`{name}` does not have the same shape at every step.") from None
    if array.dtype.kind not in ("biufUS" if path else "biuf") or not array.ndim:
        raise Unreadable(f"`{name}` holds values that are missing or not numbers.")
    return array


def from_rows(rows: Sequence[Any], name: str) -> Nested:
    """Decodes values that are stored step by step, each perhaps packed."""
    steps = [dict(nested_leaves(unpacked(row))) for row in rows]
    paths = steps[0].keys()
    if any(step.keys() != paths for step in steps):
        raise Unreadable(f"`{name}` does not have the same keys at every step.")
    return {path: _array([step[path] for step in steps], path, name) for path in paths}


def from_any(value: Any, name: str) -> Nested:
    """Decodes the values of a run of steps, however they are stored."""
    value = unpacked(value)
    by_row = isinstance(value, list) and value and isinstance(value[0], str | bytes | Mapping | tuple)
    return from_rows(value, name) if by_row else from_columns(value, name)


def spec_of(observations: Nested, notes: Notes) -> ObservationSpec:
    """Returns the spec of these observations. JSON has no bytes, so an image arrives as whole numbers."""
    fields = []
    for path, leaf in observations.items():
        if leaf.dtype.kind in "US" and notes.leaves_out(path):
            continue
        is_image = leaf.dtype == np.int64 and leaf.ndim == 4 and leaf.min() >= 0 and leaf.max() <= 255
        fields.append(field_of(path, leaf.shape[1:], np.uint8 if is_image else leaf.dtype))
    return ObservationSpec(tuple(fields))


def leaves_of(observations: Nested, spec: ObservationSpec) -> tuple[np.ndarray, ...]:
    """Returns the arrays of numbers, in the order of the spec's fields."""
    numbers = {path: leaf for path, leaf in observations.items() if leaf.dtype.kind not in "US"}
    if list(numbers) != [field.path for field in spec.fields]:
        raise Unreadable(f"has observations with other keys than the first: {spec.describe()}.")
    return tuple(numbers.values())
