"""Opens a source with the reader of its format.

Each reader is imported on first use, with the libraries that it needs.
"""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hvd_rl.config.file_settings import FileSettings
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Search, Source
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.ignoring import without_ignored
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.precision import check_episodes
from hvd_rl.datasets.recognition import Kind
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.spaces.numbered_choices import as_choices
from hvd_rl.specs.spaces import TaskSpec

# Readers of formats other than tables. Each takes a source and the settings, and returns a log or several.
_READERS = {
    Kind.DOPAMINE: "hvd_rl.datasets.formats.dopamine:open_dopamine",
    Kind.HDF5: "hvd_rl.datasets.formats.hdf5:open_hdf5",
    Kind.MINARI: "hvd_rl.datasets.formats.minari:open_minari",
    Kind.NPZ: "hvd_rl.datasets.formats.npz:open_npz",
    Kind.RLDS: "hvd_rl.datasets.formats.rlds.reader:open_rlds",
    Kind.RLLIB: "hvd_rl.datasets.formats.rllib.reader:open_rllib",
    Kind.SB3: "hvd_rl.datasets.formats.sb3:open_sb3",
}
# Settings that say how text is parsed. Another format is read correctly without them.
_PARSING_SETTINGS = {
    "decimal",
    "encoding",
    "time_format",
    "sheet",
    "break_at_gaps",
    "episodes_span_files",
    "drop_incomplete_rows",
}
_SETTINGS_OF_ONE_FORMAT = {
    "splits": Kind.RLDS,
    "last_step": Kind.RLDS,
    "policy_id": Kind.RLLIB,
    **dict.fromkeys(_PARSING_SETTINGS, Kind.TABLE),
    **dict.fromkeys(("newest_first", "terminal_values", "missing_reward", "missing_action"), Kind.TABLE),
    **dict.fromkeys(
        ("columns.categorical", "columns.time", "columns.next_features", "columns.known_before"), Kind.TABLE
    ),
}
# Any other setting says what columns and rows mean, which only tables and flat arrays leave open.
_SETTINGS_OF_ALL_FORMATS = {
    *FileSettings.model_fields,
    *("action_labels", "continuous_actions", "time_limit_steps", "episode_end", "columns.ignore", "strict"),
}
_FIXED_LAYOUTS = ("d3rlpy", "Dopamine", "Minari", "RLDS", "RLlib", "Stable-Baselines3")


class UnreadSetting(NamedTuple):
    """A setting that a dataset's format has no use for."""

    text: str
    changes_meaning: bool  # so the dataset is not what the user takes it for


def search_for(settings: ReadingSettings) -> Search:
    """Returns how to choose among a folder's files under these settings."""

    def is_log(file: Path) -> bool:
        from hvd_rl.datasets.schema.columns import expected_names
        from hvd_rl.datasets.tables.combining import holds_steps

        return holds_steps(file, settings, expected_names(settings.columns, None))

    return Search(is_log, settings.strict)


def open_source(
    source: Source, settings: ReadingSettings, task: TaskSpec | None, novelties: Novelties
) -> list[Log]:
    """Returns the source's logs. With `task`, a table is encoded with that task's features and labels."""
    with reading(source.place):
        if source.kind == Kind.TABLE:
            from hvd_rl.datasets.formats.table import open_tables

            logs = [open_tables(source.files, settings, task, novelties)]
        else:
            opened = pkgutil.resolve_name(_READERS[source.kind])(source, settings)
            logs = [
                _with_settings_applied(log, source, settings)
                for log in ([opened] if isinstance(opened, Log) else opened)
            ]
    # That reader has followed the setting itself, and brought the actions into the env's units.
    if settings.actions_normalized is None or source.kind == Kind.SB3:
        return logs
    return [replace(log, actions_normalized=settings.actions_normalized) for log in logs]


def _with_settings_applied(log: Log, source: Source, settings: ReadingSettings) -> Log:
    """Applies the settings that all formats but tables leave to this place."""
    log = without_ignored(log, settings.columns.ignore)
    if settings.strict and log.format.startswith(_FIXED_LAYOUTS):  # Flat arrays check their own.
        check_episodes(log, str(source.place))
    if settings.action_labels and not (log.action_spec and log.action_spec.labels):
        return as_choices(log, settings.action_labels)
    return log


def unread_settings(settings: ReadingSettings, kinds: set[Kind], logs: list[Log]) -> Iterator[UnreadSetting]:
    """Yields each changed setting that none of these logs reads."""
    changed = settings.model_dump(include=set(ReadingSettings.model_fields), exclude_defaults=True)
    names = [f"columns.{name}" for name in changed.pop("columns", {})] + list(changed)
    layout_is_fixed = all(log.format.startswith(_FIXED_LAYOUTS) for log in logs)
    for name in names:
        kind = _SETTINGS_OF_ONE_FORMAT.get(name)
        if kind and kind not in kinds:
            only_for = f"{kind.name.lower()} data"
        elif not kind and layout_is_fixed and name not in _SETTINGS_OF_ALL_FORMATS:
            only_for = "tables and flat arrays"
        elif name == "time_limit_steps" and all(log.format in ("Minari", "RLDS") for log in logs):
            yield UnreadSetting(
                f"dataset.{name} has no effect: {logs[0].format} marks time limits itself.",
                changes_meaning=False,
            )
            continue
        else:
            continue
        text = f"dataset.{name} has no effect: it is only for {only_for}, and this is {logs[0].format}."
        yield UnreadSetting(text, changes_meaning=name not in _PARSING_SETTINGS)
