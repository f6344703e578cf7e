"""Which reader opens which format. Each is imported on first use, with the libraries that it needs."""

import pkgutil

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.ignoring import without_ignored
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.recognition import Kind
from hvd_rl.specs.spaces import TaskSpec


def open_source(source: Source, settings: ReadingSettings, task: TaskSpec | None) -> Log:
    """The reader of `Kind.NAME` is `open_name(source, settings)` in `formats/name.py`."""
    with reading(source.place):
        if source.kind == Kind.TABLE:
            from hvd_rl.datasets.tables.reader import open_tables

            return open_tables(source.files, settings, task)
        name = source.kind.name.lower()
        log = pkgutil.resolve_name(f"hvd_rl.datasets.formats.{name}:open_{name}")(source, settings)
        return without_ignored(log, settings.columns.ignore)
