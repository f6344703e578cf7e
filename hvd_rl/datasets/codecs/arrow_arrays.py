"""Reads Arrow and Parquet files, and turns their nested columns into NumPy arrays."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hvd_rl.datasets.codecs.pickles import load_pickle
from hvd_rl.datasets.guards import Unreadable, require_memory


def open_parquet(file: Path) -> pq.ParquetFile:
    return pq.ParquetFile(file, page_checksum_verification=True)


def read_row_group(parquet: pq.ParquetFile, index: int, columns: list[str] | None = None) -> pa.Table:
    """Returns a row group, after checking that it fits in memory and holds what its metadata says."""
    group = parquet.metadata.row_group(index)
    chunks = [group.column(position) for position in range(group.num_columns)]
    if columns is not None:
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns]
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    require_memory(f"row group {index}", [size])
    table = parquet.read_row_group(index, columns, use_threads=False)
    table.validate(full=True)
    if table.num_rows != group.num_rows:
        raise Unreadable(f"row group {index} holds {table.num_rows} of its {group.num_rows} rows.")
    return table


def read_table(file: Path, columns: list[str] | None = None) -> pa.Table:
    """Returns a whole Parquet file, or an Arrow IPC file if the suffix is `.arrow`."""
    if file.suffix == ".arrow":
        table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()
        table.validate(full=True)
        return table
    with open_parquet(file) as parquet:
        groups = [read_row_group(parquet, index, columns) for index in range(parquet.num_row_groups)]
        return pa.concat_tables(groups) if groups else parquet.schema_arrow.empty_table()


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns the values as one array, without chunks, dictionary encoding or an extension type."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def to_arrays(column: pa.Array | pa.ChunkedArray, field: pa.Field) -> Any:
    """Returns an array [rows, ...] for numbers and lists of them, a dict for a struct, and a list for text or bytes."""
    array = plain(column)
    if array.null_count:
        raise Unreadable(f"`{field.name}` has missing values.")
    if pa.types.is_struct(array.type):
        return {child.name: to_arrays(array.field(child.name), child) for child in array.type}
    if not is_list(array.type):
        numeric = pa.types.is_primitive(array.type)
        return array.to_numpy(zero_copy_only=False) if numeric else array.to_pylist()
    lengths = np.unique(pc.list_value_length(array).to_numpy())
    items = to_arrays(array.flatten(), pa.field(field.name, array.type.value_type))
    if len(lengths) > 1 or not isinstance(items, np.ndarray):
        raise Unreadable(f"`{field.name}` does not hold the same number of numbers in every row.")
    row_shape = _tensor_shape(field) or (*lengths, *items.shape[1:])
    return items.reshape(len(array), *row_shape)


def _tensor_shape(field: pa.Field) -> tuple[int, ...]:
    """Returns the shape that Ray or Arrow keeps beside a tensor's flat list, or () if the field has none."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        stated = metadata[b"ARROW:extension:metadata"]
        is_pickled = stated.startswith(b"\x80")
        return tuple(load_pickle(stated) if is_pickled else json.loads(stated))
    return tuple(getattr(field.type, "shape", None) or ())
