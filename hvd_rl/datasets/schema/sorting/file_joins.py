"""Decides whether an id that several files share names one episode (files by month) or one in each (runs)."""

import re

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Basis, Evidence, FileJoin, Finding, Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.sorting.gaps import spacing_of
from hvd_rl.datasets.schema.sorting.sort_keys import SortKeys
from hvd_rl.datasets.schema.usual_names import is_usual_name
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import Times
from hvd_rl.errors import InputError

_PERIOD = re.compile(r".*(year|quarter|month|week|day|date|hour|period)|dt|ds")


def infer_file_join(
    sheets: Sheets,
    roles: Roles,
    groups: np.ndarray,
    keys: SortKeys,
    last_rows: np.ndarray,
    settings: ReadingSettings,
    notes: Notes,
) -> Finding[FileJoin]:
    """Returns whether episodes span files. `groups` numbers each row's id, and `last_rows` marks the ends."""
    if settings.episodes_span_files is not None:
        answer = FileJoin.JOINED if settings.episodes_span_files else FileJoin.APART
        return Finding(answer, Evidence.of_setting("episodes_span_files"))

    trial = _TrialJoin(sheets, groups, keys, last_rows, notes)
    if keys.are_steps:
        return trial.judge_by_steps()
    if Role.EPISODE not in roles:
        return trial.judge_without_ids(keys.times)
    if not trial.shared_ids:
        return _apart("no id is in two files")
    if 2 * trial.ended_ids >= trial.shared_ids:
        return _apart("the episodes end within their files")
    if keys.times:
        return trial.judge_by_times(keys.times, _are_numbered(sheets, roles))
    return trial.judge_by_file_order(_are_numbered(sheets, roles))


def _are_numbered(sheets: Sheets, roles: Roles) -> bool:
    """Returns whether the ids are a program's count of episodes, which starts again with each of its runs."""
    name = roles[Role.EPISODE]
    ids, _ = sheets.distinct(name)
    counts_up = any(set(ids) == set(map(str, range(start, start + len(ids)))) for start in (0, 1))
    return counts_up and is_usual_name(name, Role.EPISODE)


def _joined(reason: str, basis: Basis = Basis.VALUES) -> Finding[FileJoin]:
    return Finding(FileJoin.JOINED, Evidence(basis, reason))


def _apart(reason: str, basis: Basis = Basis.VALUES) -> Finding[FileJoin]:
    return Finding(FileJoin.APART, Evidence(basis, reason))


class _TrialJoin:
    """The rows in the order that they would have if the files were joined, and what speaks against that."""

    def __init__(
        self, sheets: Sheets, groups: np.ndarray, keys: SortKeys, last_rows: np.ndarray, notes: Notes
    ) -> None:
        self.sheets = sheets
        self.notes = notes
        self.has_ends = bool(last_rows.any())
        self.rows = np.lexsort((keys.values, groups))
        # These three have an element for each pair of neighbouring rows.
        self.same_id = np.diff(groups[self.rows]) == 0
        self.same_key = np.diff(keys.values[self.rows]) == 0
        self.crossing = self.same_id & (np.diff(sheets.table_of[self.rows]) != 0)

        def count_ids(pairs: np.ndarray) -> int:
            return len(np.unique(groups[self.rows[:-1][pairs]]))

        self.shared_ids = count_ids(self.crossing)
        self.tied_ids = count_ids(self.crossing & self.same_key)
        self.ended_ids = count_ids(self.crossing & last_rows[self.rows[:-1]])
        self.place = f"{sheets.first.file} and {len(sheets.tables) - 1:,} more"

    def judge_by_steps(self) -> Finding[FileJoin]:
        if self.tied_ids and 2 * self.tied_ids < self.shared_ids:
            self._doubt(f"only {self.tied_ids:,} of them repeat a step")
        if (self.same_id & self.same_key).any():
            return _apart("step numbers repeat")
        return _joined("no episode repeats a step number")

    def judge_without_ids(self, times: Times | None) -> Finding[FileJoin]:
        """Returns whether the files are one series, or one each."""
        if times is None:
            return _apart("nothing orders the files' rows", Basis.ASSUMED)
        if self.tied_ids:
            return _apart("the files' times repeat")
        one_after_another = self.crossing.sum() < len(self.sheets.tables)
        if (self.sheets.first.partitions or one_after_another) and self._evenly_spaced(times):
            return _joined("the files' times form one even series")
        return _apart("the files' times form no even series")

    def judge_by_times(self, times: Times, numbered: bool) -> Finding[FileJoin]:
        if 2 * self.tied_ids >= self.shared_ids:
            if not numbered:
                self._doubt("their times repeat")
            return _apart("the times of an id repeat")
        if not self.has_ends and not self._evenly_spaced(times):
            if numbered:
                self._doubt("their times are irregular")
            return _joined("the times of an id are irregular, but do not repeat", Basis.ASSUMED)
        return _joined("the times of an id go on from file to file")

    def judge_by_file_order(self, numbered: bool) -> Finding[FileJoin]:
        """Joins files that have one row for each id, and so picture one period, or whose episodes end later."""
        several_rows_in_a_file = (self.same_id & ~self.crossing).any()
        if several_rows_in_a_file and (self.ended_ids or not self.has_ends):
            if not numbered:
                self._doubt("no step or time column shows whether they go on")
            return _apart("an id has several rows in each file", Basis.ASSUMED)
        for name in self.sheets.first.partitions:
            if not _PERIOD.fullmatch(name_key(name)):
                raise InputError(
                    f"{self.place}: an episode has rows in several partitions by `{name}`, so their order is "
                    "unknown. Set dataset.columns.time or dataset.columns.step."
                )
        files = [table.file for table in self.sheets.tables]
        if len({re.sub(r"\d+", "0", str(file)) for file in files}) > 1:
            self.notes.doubt(
                f"{self.place}: an episode has rows in several files, and their names are not numbered in order. "
                "Set dataset.columns.time, or dataset.episodes_span_files=true if they come in the order "
                f"{listing(file.name for file in files)}."
            )
        return _joined("the files are in the order of time", Basis.ASSUMED)

    def _evenly_spaced(self, times: Times) -> bool:
        return spacing_of(times, self.rows, np.append(self.same_id, False)).even

    def _doubt(self, reason: str) -> None:
        self.notes.doubt(
            f"{self.place}: {self.shared_ids:,} ids are in several files, and {reason}. Set "
            "dataset.episodes_span_files=true if an id names one episode, and false if it names one in each file."
        )
