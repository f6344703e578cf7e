"""Makes columns of Hive partitions: the folders named KEY=VALUE that a table's files lie in."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import TEXT, Table


def with_partitions(tables: list[Table], wanted: set[str]) -> list[Table]:
    """Returns the tables with a column for each partition key.

    A key with one value for all files says nothing, and becomes a column only if its `name_key` is `wanted`.
    """
    values_by_table = [_partition_values(table.file) for table in tables]
    keys = dict.fromkeys(key for values in values_by_table for key in values)
    varied = [key for key in keys if len({values.get(key) for values in values_by_table}) > 1]
    used = [key for key in keys if key in varied or name_key(key) in wanted]
    return [
        replace(with_constants(table, {key: values.get(key, "") for key in used}), partitions=varied)
        for table, values in zip(tables, values_by_table, strict=True)
    ]


def with_constants(table: Table, cells: dict[str, str]) -> Table:
    """Returns the table with a constant column for each of these names that it lacks."""
    added = {
        name: pa.repeat(pa.scalar(cell, TEXT), len(table))
        for name, cell in cells.items()
        if not table.has(name)
    }
    return replace(table, names=[*table.names, *added], columns=[*table.columns, *added.values()])


def _partition_values(file: Path) -> dict[str, str]:
    """Returns the keys and values of the folders right above the file, from the outermost."""
    folders = list(takewhile(lambda name: re.match(r"[^=]+=", name), reversed(file.absolute().parent.parts)))
    values = {}
    for folder in reversed(folders):
        key, value = map(unquote, folder.split("=", 1))
        values[key] = "" if value == "__HIVE_DEFAULT_PARTITION__" else value.strip()
    return values
