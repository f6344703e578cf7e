"""Opens a source with the reader of its format.

Each reader is imported on first use, with the libraries that it needs.
"""

import pkgutil
from collections.abc import Iterator
from operator import attrgetter

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.ignoring import without_ignored
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.recognition import Kind
from hvd_rl.specs.spaces import TaskSpec

# Readers of formats other than tables. Each takes a source and the settings, and returns a log.
_READERS = {
    Kind.DOPAMINE: "hvd_rl.datasets.formats.dopamine:open_dopamine",
    Kind.HDF5: "hvd_rl.datasets.formats.hdf5:open_hdf5",
    Kind.MINARI: "hvd_rl.datasets.formats.minari:open_minari",
    Kind.NPZ: "hvd_rl.datasets.formats.npz:open_npz",
    Kind.RLDS: "hvd_rl.datasets.formats.rlds.reader:open_rlds",
    Kind.RLLIB: "hvd_rl.datasets.formats.rllib.reader:open_rllib",
    Kind.SB3: "hvd_rl.datasets.formats.sb3:open_sb3",
}
# Settings that only one format reads.
_SETTINGS_OF = {
    Kind.RLDS: ["splits", "last_step"],
    Kind.RLLIB: ["policy_id"],
    Kind.TABLE: [
        "episodes_span_files",
        "drop_incomplete_rows",
        "decimal",
        "encoding",
        "time_format",
        "sheet",
        "continuous_actions",
        "terminal_values",
        "missing_reward",
        "missing_action",
        "break_at_gaps",
        "columns.categorical",
        "columns.time",
        "columns.next_features",
    ],
}


def open_source(source: Source, settings: ReadingSettings, task: TaskSpec | None) -> Log:
    """Returns the source's log. With `task`, a table is encoded with that task's features and labels."""
    with reading(source.place):
        if source.kind == Kind.TABLE:
            from hvd_rl.datasets.formats.table import open_tables

            return open_tables(source.files, settings, task)
        open_log = pkgutil.resolve_name(_READERS[source.kind])
        return without_ignored(open_log(source, settings), settings.columns.ignore)


def unread_settings(settings: ReadingSettings, kinds: set[Kind]) -> Iterator[str]:
    """Yields a warning for each changed setting that none of these formats reads."""
    defaults = ReadingSettings()
    for kind, names in _SETTINGS_OF.items():
        if kind in kinds:
            continue
        for name in names:
            value_in = attrgetter(name)
            if value_in(settings) != value_in(defaults):
                yield f"dataset.{name} has no effect: it is only for {kind.name.lower()} data."
