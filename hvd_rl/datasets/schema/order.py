"""Groups a table's rows into episodes, and puts each episode's rows in order."""

from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonpath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.end_rules import last_rows, rows_at_limit
from hvd_rl.datasets.schema.evidence import Basis, Evidence, FileJoin, Finding, Grouping, Ordering, Role
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles
from hvd_rl.datasets.schema.sorting.file_joins import infer_file_join
from hvd_rl.datasets.schema.sorting.gaps import spacing_of
from hvd_rl.datasets.schema.sorting.sort_keys import SortKeys, find_sort_keys, places_in_files
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import index_within_runs

_MOST_SKIPS = (
    0.1  # of the steps. Each costs a row that goes on, so more would overstate how often episodes end.
)
_FEWEST_REUSED_IDS = 3
IF_NEWEST_FIRST = "If the file lists its newest rows first, set dataset.newest_first=true."
# Patterns of cells that cannot be an episode's id, and what is wrong with them.
_BAD_IDS = {
    r"(?i)^(|nan|null|#?n/a)$": ". Every row must name its episode.",
    r"^\d[.,]\d{1,5}E\+(1[1-9]|[2-9]\d)$": ": a spreadsheet has rounded the episodes' ids.",
}


@dataclass(frozen=True)
class RowOrder:
    """A table's rows by episode and time. All arrays but `ids` have an element for each row, in that order."""

    rows: np.ndarray  # the row's number in the table
    episode: np.ndarray  # an index into `ids`
    ids: np.ndarray  # the episodes' ids, as objects
    grouping: Finding[Grouping]
    ordering: Finding[Ordering]
    file_join: Finding[FileJoin] | None = None
    steps: np.ndarray | None = None  # the step's number, if the table has one
    stride: int = 1  # the step column's numbers are `steps` times this
    stops_together: bool = False  # every episode's last row has the same step or time
    gaps: np.ndarray | bool = False  # a period is skipped after the row

    @cached_property
    def last(self) -> np.ndarray:
        """Which rows are the last of their episodes."""
        return np.append(np.diff(self.episode) != 0, True)

    @cached_property
    def followed(self) -> np.ndarray:
        """Which rows have the very next step of their episode in the next row."""
        skips = self.gaps if self.steps is None else np.append(np.diff(self.steps) != 1, True)
        return ~(self.last | skips)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each episode's rows start, and where the last one's end."""
        return np.append(0, np.flatnonzero(self.last) + 1)


class _Groups(NamedTuple):
    """The rows that share an id. Without an episode column, all rows are one group, or each file's are."""

    ids: list[int] | list[str]
    of_row: np.ndarray  # an index into `ids`


class _Tie(NamedTuple):
    """Two rows of one group with the same step or time."""

    earlier: int
    later: int


def one_step_order(sheets: Sheets, roles: Roles, evidence: Evidence) -> RowOrder:
    """Returns each row as an episode, which has the row's id only if no two rows share one."""
    numbers = np.arange(len(sheets))
    grouping = Finding(Grouping.ONE_STEP, evidence)
    ordering = Finding(Ordering.FILE_ORDER, evidence)
    if Role.EPISODE in roles and sheets.is_unique(roles[Role.EPISODE]):
        groups = _groups_by_id(sheets, roles[Role.EPISODE])
        if len(groups.ids) == len(sheets):
            return RowOrder(
                np.argsort(groups.of_row), numbers, np.array(groups.ids, object), grouping, ordering
            )
    return RowOrder(numbers, numbers, numbers.astype(object), grouping, ordering)


def infer_order(
    sheets: Sheets,
    roles: Roles,
    flags: Flags,
    idle: np.ndarray,
    settings: ReadingSettings,
    notes: Notes,
    *,
    stride: int | None = 1,
) -> RowOrder:
    """Returns the rows by episode and time. `idle` marks the rows with neither an action nor a reward.

    The step column goes up by `stride` in one step. If that is None, its numbers show it.
    """
    has_ids = Role.EPISODE in roles
    groups = _groups_by_id(sheets, roles[Role.EPISODE]) if has_ids else _one_group(sheets)
    keys = find_sort_keys(sheets, roles, groups.of_row if has_ids else None, idle, settings, stride)

    file_join = None
    if len(sheets.tables) > 1:
        ends = idle if idle.any() else flags.ended
        file_join = infer_file_join(sheets, roles, groups.of_row, keys, ends, settings, notes)
        if file_join.answer is FileJoin.APART:
            groups = _split_by_file(sheets, groups)

    if has_ids and settings.strict and not settings.newest_first:
        groups = _split_reused_ids(groups, keys, flags.ended)

    rows, restarts = _sort_rows(sheets, groups.of_row, keys, settings, has_ids=has_ids)
    if has_ids:
        episode = groups.of_row[rows]
        ids = groups.ids
    else:
        # A row whose flag is missing may have been the last. Only step numbers can show that it was not.
        ended = flags.ended if keys.are_steps else flags.ended | flags.unknown
        starts = restarts.copy()
        starts[1:] |= last_rows(ended[rows], flags.closing[rows])[:-1] | (np.diff(groups.of_row[rows]) != 0)
        starts[1:] |= np.broadcast_to(flags.seams, len(rows))[rows[:-1]]
        if settings.strict and not (restarts.any() or flags.closing.any() or Role.TRUNCATED in roles):
            last = np.append(starts[1:], True)
            # One row more than the limit may be a final observation.
            if np.diff(np.flatnonzero(last), prepend=-1).max() > (settings.time_limit_steps or 0) + 1:
                starts[1:] |= rows_at_limit(last, settings)[:-1]
        episode = np.cumsum(starts)
        ids = list(range(episode[-1] + 1))

    order = RowOrder(
        rows=rows,
        episode=episode,
        ids=np.array(ids, object),
        grouping=_grouping(roles, keys, restarts),
        ordering=keys.ordering,
        file_join=file_join,
        steps=keys.values[rows]
        if keys.are_steps and (settings.break_at_gaps or not settings.strict)
        else None,
        stride=keys.stride,
        stops_together=bool(keys.column)
        and not np.ptp(keys.values[rows][np.append(np.diff(episode) != 0, True)]),
    )
    if keys.times and settings.break_at_gaps:
        return replace(order, gaps=spacing_of(keys.times, order.rows, ~order.last).gaps)
    return order


def _grouping(roles: Roles, keys: SortKeys, restarts: np.ndarray) -> Finding[Grouping]:
    if Role.EPISODE in roles:
        return roles.finding(Grouping.EPISODE_COLUMN, Role.EPISODE)
    if restarts.any():
        return Finding(Grouping.RESTARTS, Evidence(Basis.VALUES, "the count starts again"), (keys.column,))
    if roles.has_any(*BOUNDARY_MARKS, *END_FLAGS):
        return roles.finding(Grouping.FLAGS, *BOUNDARY_MARKS, *END_FLAGS)
    return Finding(
        Grouping.UNMARKED, Evidence(Basis.ASSUMED, "no column names the episodes or marks their ends")
    )


def _one_group(sheets: Sheets) -> _Groups:
    return _Groups([0], np.zeros(len(sheets), np.int64))


def _groups_by_id(sheets: Sheets, name: str) -> _Groups:
    """Returns the ids in an episode column, in their natural order. They are numbers if all are whole."""
    cells, cell_of_row = sheets.distinct(name)
    texts = pa.array(cells)
    for pattern, problem in _BAD_IDS.items():
        is_bad = np.asarray(pc.match_substring_regex(texts, pattern))[cell_of_row]
        if is_bad.any():
            raise sheets.error(is_bad.argmax(), name, problem)

    if pc.all(pc.match_substring_regex(texts, r"^(0|-?[1-9]\d{0,30})([.,]00?)?$")).as_py():
        numbers = [int(cell.partition(".")[0].partition(",")[0]) for cell in cells]
        return _grouped(numbers, sorted(dict.fromkeys(numbers)), cell_of_row)
    # Ids of one pattern, such as C-0017, sort as text in their natural order, and many times faster.
    one_pattern = len(pc.replace_substring_regex(texts, "[0-9]", "0").unique()) == 1
    return _grouped(cells, sorted(cells) if one_pattern else sorted(cells, key=natural_key), cell_of_row)


def _grouped(
    id_of_cell: list[int] | list[str], sorted_ids: list[int] | list[str], cell_of_row: np.ndarray
) -> _Groups:
    position = {episode_id: index for index, episode_id in enumerate(sorted_ids)}
    return _Groups(sorted_ids, np.array([position[episode_id] for episode_id in id_of_cell])[cell_of_row])


def _split_by_file(sheets: Sheets, groups: _Groups) -> _Groups:
    """Returns a group for each id in each file, with ids such as `run2.csv:17`."""
    count = len(groups.ids)
    pairs, pair_of_row = np.unique(sheets.table_of * count + groups.of_row, return_inverse=True)
    root = commonpath([table.file.absolute() for table in sheets.tables])
    files = [table.file.absolute().relative_to(root) for table in sheets.tables]
    return _Groups(
        [f"{files[pair // count]}:{groups.ids[pair % count]}" for pair in pairs.tolist()], pair_of_row
    )


def _split_reused_ids(groups: _Groups, keys: SortKeys, ended: np.ndarray) -> _Groups:
    """Returns a group for each unbroken run of an id, if the ids start again, as where a second job has appended.

    That shows in an id which comes back after its episode has ended, or with its steps starting again.
    """
    is_first = np.append(True, np.diff(groups.of_row) != 0)
    firsts = np.flatnonzero(is_first)
    if len(firsts) < len(groups.ids) + _FEWEST_REUSED_IDS or 2 * len(firsts) > len(is_first):
        return groups
    lasts = np.append(firsts[1:], len(is_first)) - 1
    runs = np.argsort(groups.of_row[firsts], kind="stable")
    group_of_run = groups.of_row[firsts[runs]]
    comes_back = np.diff(group_of_run) == 0
    if keys.are_steps:
        are_new = (keys.values[firsts[runs[1:]]] == keys.values.min())[comes_back].all()
    else:  # A job may have been stopped within an episode.
        are_new = ended[lasts[runs[:-1]]][comes_back].mean() >= 0.9
    if not are_new:
        return groups
    uses = index_within_runs(np.bincount(group_of_run)) + 1
    ids = [
        f"{groups.ids[group]}#{use}" for group, use in zip(group_of_run.tolist(), uses.tolist(), strict=True)
    ]
    return _Groups(ids, np.argsort(runs)[np.cumsum(is_first) - 1])


def _sort_rows(
    sheets: Sheets, groups: np.ndarray, keys: SortKeys, settings: ReadingSettings, *, has_ids: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows by group and sort key, and at which of them the count starts again.

    Where sort keys repeat within a group, the file's order holds if it agrees with them. Else this raises `InputError`.
    """
    rows = np.lexsort((keys.values, groups))
    restarts = np.zeros(len(rows), bool)
    if not keys.column:
        return rows, restarts
    tied = (np.diff(groups[rows]) == 0) & (np.diff(keys.values[rows]) == 0)
    if not tied.any():
        return rows, restarts
    tied_across_files = tied & (np.diff(sheets.table_of[rows]) != 0)
    if tied_across_files.any():  # The exports overlap.
        raise _tie_error(sheets, keys.column, _first_tie(rows, tied_across_files), has_ids=has_ids)

    tie = _first_tie(rows, tied)
    rows = np.lexsort((places_in_files(sheets, settings), groups))
    same_group = np.diff(groups[rows]) == 0
    change = np.diff(keys.values[rows])
    if has_ids:  # Times may repeat within an episode, and step numbers may not.
        in_order = change >= 1 if keys.are_steps else change >= 0
    else:  # The count may start again with every episode.
        at_lowest = keys.values[rows][1:] == keys.values.min()
        restarts[1:] = at_lowest if keys.are_steps else at_lowest & (change < 0)
        goes_on = change == 1 if keys.are_steps else change > 0
        in_order = restarts[1:] | goes_on
    if (same_group & ~in_order).any():
        is_reversed = not (keys.are_steps or settings.newest_first) and (change[same_group] <= 0).all()
        advice = f" {IF_NEWEST_FIRST}" if is_reversed else " Number the steps, and set dataset.columns.step."
        if has_ids and not is_reversed:
            advice += (
                " If the file is in order, as where the clocks went back, leave dataset.columns.time unset and set "
                f"dataset.columns.ignore=[{keys.column}]."
            )
        raise _tie_error(sheets, keys.column, tie, has_ids=has_ids, advice="" if keys.are_steps else advice)
    return rows, restarts


def _first_tie(rows: np.ndarray, tied_with_next: np.ndarray) -> _Tie:
    index = tied_with_next.argmax()
    return _Tie(int(rows[index]), int(rows[index + 1]))


def _tie_error(sheets: Sheets, name: str, tie: _Tie, *, has_ids: bool, advice: str = "") -> InputError:
    earlier = sheets.place(tie.earlier)
    if sheets.table_of[tie.earlier] == sheets.table_of[tie.later]:
        earlier = earlier.rpartition(": ")[2]  # without the file's name
    if has_ids:
        consequence = "in the same episode."
    else:
        consequence = (
            "so their order is unknown. Set dataset.columns.episode, or dataset.one_step=true if each row is "
            "a decision of its own."
        )
    return sheets.error(tie.later, name, f", as in {earlier}, {consequence}{advice}")


def check_gaps(sheets: Sheets, order: RowOrder, settings: ReadingSettings, notes: Notes) -> None:
    """Warns of the rows that give no transition because the next step is skipped, and doubts a log with many."""
    skips = ~order.followed & ~order.last
    if not skips.any():
        return
    links = np.count_nonzero(~order.last)
    unit = "period" if order.steps is None else "step"
    problem = f", after a skipped {unit} ({skips.sum():,} such gaps among {links:,} pairs of rows). "
    report = notes.warn
    if skips.sum() > max(2, _MOST_SKIPS * links) and not settings.drop_incomplete_rows:
        report = notes.doubt
        problem += (
            "If each row is the next step all the same, set dataset.break_at_gaps=false. If steps are missing, "
            "set dataset.drop_incomplete_rows=true to drop the rows before the gaps."
        )
    else:
        problem += "The rows before the gaps are dropped, unless you set dataset.break_at_gaps=false."
    report(str(sheets.error(order.rows[skips.argmax() + 1], order.ordering.columns[0], problem)))
