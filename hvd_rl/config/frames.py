"""Turns a table in memory into Arrow, and into a Parquet file that a config can name.

A *frame* is a pandas or polars DataFrame, an Arrow table, or a dict of arrays. Each is recognised by its
attributes, so neither pandas nor polars is imported, and pyarrow only once a frame is met.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.atomic import staged
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa


def is_frame(value: object) -> bool:
    return (
        isinstance(value, Mapping) or _has_arrow_stream(value) or _is_pandas(value) or _is_lazy_polars(value)
    )


def _has_arrow_stream(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__")


def _is_pandas(value: object) -> bool:
    return hasattr(value, "iloc")


def _is_lazy_polars(value: object) -> bool:
    return hasattr(value, "collect_schema") and not _has_arrow_stream(value)


def as_paths(value: Any) -> Any:
    """Returns a `dataset.path` as text, saving each frame in it to a file. Other values are left for validation."""
    if isinstance(value, list | tuple):
        return [as_paths(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_frame(value):
        return saved_frame(value)
    return value


def saved_frame(frame: object, folder: Path | None = None) -> str:
    """Saves a frame as Parquet that only its owner can read, by default in the cache, and returns the path.

    The file is named for its contents, so that a run on the same rows can resume.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = arrow_table(frame)
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(table.combine_chunks(), sink, store_schema=False)
    except pa.ArrowException as error:
        raise InputError(f"The table has a column that Parquet cannot hold: {error}") from None
    data = sink.getvalue()
    digest = hashlib.sha256(data).hexdigest()[:24]
    file = (folder or cache_folder() / "tables") / f"{digest}.parquet"
    is_private = file.is_file() and not file.stat().st_mode & 0o077
    if not (is_private and file.read_bytes() == memoryview(data).cast("B")):
        with staged(file) as draft:
            file.parent.chmod(0o700)
            draft.touch(mode=0o600)
            draft.write_bytes(data)
    return str(file)


def arrow_table(frame: Any) -> pa.Table:
    """Converts a frame to Arrow. Raises an `InputError` if it is no frame, or if its columns make no table."""
    import pyarrow as pa

    if not is_frame(frame):
        raise InputError(f"A {type(frame).__name__} is neither a path, a DataFrame nor a dict of arrays.")
    try:
        if _is_pandas(frame):
            return _table_of_columns(_with_index_as_columns(frame))
        if isinstance(frame, Mapping):
            return _table_of_columns(frame)
        if _is_lazy_polars(frame):
            frame = frame.collect()
        if hasattr(frame, "to_arrow"):
            # polars' stream would hold its categories as views, which Parquet cannot store.
            frame = frame.to_arrow()
        return pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"A table needs columns with one value for each row: {error}") from None


def with_columns(frame: Any, columns: Mapping[str, np.ndarray]) -> Any:
    """Returns a copy of a frame, of its own kind, with these columns in place of any that have their names."""
    if _is_pandas(frame):
        return frame.assign(**columns)
    if isinstance(frame, Mapping):
        return {**frame, **columns}
    if hasattr(frame, "with_columns"):  # polars
        return frame.with_columns(**columns)
    table = arrow_table(frame)
    table = table.drop_columns([name for name in columns if name in table.column_names])
    for name, values in columns.items():
        table = table.append_column(name, _arrow_column(values))
    return table


def _with_index_as_columns(frame: Any) -> Any:
    """Returns a pandas frame with the named levels of its index as columns, since a name marks them as data."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def _table_of_columns(columns: Mapping[Any, Any]) -> pa.Table:
    import pyarrow as pa

    names = []
    arrays = []
    for name, values in columns.items():
        names.append(str(name))
        arrays.append(_arrow_column(values))
    return pa.table(arrays, names)


def _arrow_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """Converts one column. A dict of arrays becomes a struct, and the further axes of an array become lists."""
    import pyarrow as pa

    if isinstance(values, str) or np.isscalar(values):
        raise TypeError(f"{values!r} is a single value")
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, Mapping):
        return arrow_table(values).to_struct_array()
    if isinstance(values, np.ndarray) and values.ndim > 1:
        elements = _arrow_column(values.reshape(-1, *values.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(elements, values.shape[1])
    if _holds_pandas_periods(values):
        values = values.dt.to_timestamp()
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException:  # numbers among text
        return pa.array([None if cell is None else str(cell) for cell in values])


def _holds_pandas_periods(values: object) -> bool:
    dtype = getattr(values, "dtype", None)
    return bool(getattr(dtype, "freq", None)) and hasattr(values, "dt")
