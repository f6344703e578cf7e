"""Opens table files as a log, in three steps: parse them, infer their schema, and build the episodes."""

from pathlib import Path

import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.from_table import build_log, table_rows
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.columns import expected_names
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.schema.table_schema import TableSchema, infer_schema
from hvd_rl.datasets.table_rows import Cells
from hvd_rl.datasets.tables.combining import load_sheets
from hvd_rl.specs.spaces import TaskSpec


def open_tables(
    files: list[Path], settings: ReadingSettings, task: TaskSpec | None, novelties: Novelties
) -> Log:
    """Returns the log in these files. With the `task` of a trained policy, it gets that task's encoding."""
    notes = Notes(refuses_at_once=settings.strict)
    schema = _schema_of(files, settings, task, novelties, notes)

    def read_cells() -> Cells:
        again = _schema_of(files, settings, task, novelties, Notes())
        return Cells(again.sheets, again.roles)

    log = build_log(files, schema, notes)
    log.table = table_rows(schema, settings.time_format, read_cells)

    del schema
    pa.default_memory_pool().release_unused()  # Arrow would keep the cells' memory for the whole job.
    return log


def _schema_of(
    files: list[Path], settings: ReadingSettings, task: TaskSpec | None, novelties: Novelties, notes: Notes
) -> TableSchema:
    sheets = load_sheets(files, settings, expected_names(settings.columns, task), notes)
    return infer_schema(sheets, settings, task, notes, novelties)
