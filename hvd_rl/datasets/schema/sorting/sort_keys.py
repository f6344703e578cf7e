"""Decides what a table's rows are sorted by: their step numbers, their times, or their places in the file."""

from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Finding, Ordering, Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.cells import MISSING, numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import Times, read_times

_FEWEST_STRIDES = 3


@dataclass(frozen=True)
class SortKeys:
    """A number for each row, by which the rows of an episode sort."""

    values: np.ndarray
    ordering: Finding[Ordering]
    times: Times | None = None  # if the sort keys stand for times
    stride: int = 1  # by how much the step column goes up in one step

    @property
    def are_steps(self) -> bool:
        """Whether the sort keys count steps, so that a missing number is a missing step."""
        return self.ordering.answer is Ordering.STEP_COLUMN

    @property
    def column(self) -> str:
        """The column that the sort keys come from. It is empty for the file's order."""
        return self.ordering.columns[0] if self.ordering.columns else ""


def find_sort_keys(
    sheets: Sheets,
    roles: Roles,
    episodes: np.ndarray | None,
    idle: np.ndarray,
    settings: ReadingSettings,
    stride: int | None,
) -> SortKeys:
    """Returns every row's sort key. `episodes` numbers each row's id, if the table has ids.

    An `idle` row, with neither an action nor a reward, is a final observation, and may lack a number or a time.
    Without a `stride`, the step numbers show it.
    """
    name = roles.column(Role.STEP) or roles.column(Role.TIME)
    if not name or not idle.any():
        return _in_strides(_read_sort_keys(sheets, roles, settings), episodes, stride)
    unplaced = idle & sheets.among(name, MISSING)
    if not unplaced.any() or unplaced.all():
        return _in_strides(_read_sort_keys(sheets, roles, settings), episodes, stride)

    keys = _read_sort_keys(sheets.where(~unplaced), roles, settings)
    keys = _in_strides(keys, None if episodes is None else episodes[~unplaced], stride)
    known = keys.values
    if not keys.are_steps:
        known = 2 * np.unique(known, return_inverse=True)[1]  # which leaves room after every time
    values = _with_final_observations(sheets, name, known, unplaced, episodes)
    times = keys.times
    if times:
        index_among_placed = np.cumsum(~unplaced) - 1
        readings = [np.where(unplaced, np.nan, reading[index_among_placed]) for reading in times.readings]
        times = times._replace(readings=readings)
    return replace(keys, values=values, times=times)


def _in_strides(keys: SortKeys, episodes: np.ndarray | None, stride: int | None) -> SortKeys:
    """Returns step numbers such as 0, 5, 10 as 0, 1, 2."""
    if not keys.are_steps:
        return keys
    if stride is None:
        if episodes is None:
            episodes = np.zeros(len(keys.values), int)
        some_step = np.zeros(episodes.max() + 1, np.int64)
        some_step[episodes] = keys.values
        distances = keys.values - some_step[episodes]
        stride = int(np.gcd.reduce(distances)) if np.count_nonzero(distances) >= _FEWEST_STRIDES else 1
    if stride == 1:
        return keys
    evidence = Evidence(Basis.VALUES, f"they go up by {stride} in each step")
    ordering = replace(keys.ordering, evidence=evidence)
    return replace(keys, values=keys.values // stride, ordering=ordering, stride=stride)


def _read_sort_keys(sheets: Sheets, roles: Roles, settings: ReadingSettings) -> SortKeys:
    if Role.STEP in roles:
        name = roles[Role.STEP]
        values = numbers(sheets, name).values
        not_whole = ~(np.abs(values) < 2**53) | (values != np.floor(values))
        if not not_whole.any():
            return SortKeys(values.astype(np.int64), roles.finding(Ordering.STEP_COLUMN, Role.STEP))
        if name.casefold() != "t" or settings.columns.step:
            problem = ", not a whole number. For times, set dataset.columns.time."
            raise sheets.error(not_whole.argmax(), name, problem)
        # `t` is as often a time as a step.
        times = read_times(sheets, name, settings.time_format)
        evidence = Evidence(Basis.VALUES, "they are not all whole numbers")
        return SortKeys(times.ranks, Finding(Ordering.TIME_COLUMN, evidence, (name,)), times)
    if Role.TIME in roles:
        times = read_times(sheets, roles[Role.TIME], settings.time_format, roles.column(Role.CLOCK))
        return SortKeys(times.ranks, roles.finding(Ordering.TIME_COLUMN, Role.TIME, Role.CLOCK), times)
    evidence = Evidence(Basis.ASSUMED, "no column holds steps or times")
    if settings.newest_first:
        evidence = Evidence.of_setting("newest_first")
    return SortKeys(places_in_files(sheets, settings), Finding(Ordering.FILE_ORDER, evidence))


def places_in_files(sheets: Sheets, settings: ReadingSettings) -> np.ndarray:
    """Returns each row's place, when each file is read from its oldest row on."""
    places = np.arange(len(sheets))
    if not settings.newest_first:
        return places
    return np.lexsort((-places, sheets.table_of))  # A reversal is its own inverse.


def _with_final_observations(
    sheets: Sheets, name: str, known: np.ndarray, unplaced: np.ndarray, episodes: np.ndarray | None
) -> np.ndarray:
    """Returns sort keys for all rows, from the `known` ones of those that are not `unplaced`.

    An unplaced row follows the last step of its episode, or without episode ids the row above it.
    """
    keys = known[np.maximum(np.cumsum(~unplaced) - 1, 0)]
    if episodes is None:
        return keys + unplaced

    # Files may use the same ids for different episodes, so a step in the row's own file has the last word.
    episodes_by_file = episodes * len(sheets.tables) + sheets.table_of
    for grouping in (episodes, episodes_by_file):
        groups = np.unique(grouping, return_inverse=True)[1]
        latest = np.full(len(groups), known.min() - 1)
        np.maximum.at(latest, groups[~unplaced], known)
        keys = np.where(unplaced & (latest[groups] >= known.min()), latest[groups], keys)

    # In a file that is in order, an unplaced row before its episode's end is a step that lost its values.
    rows = np.argsort(episodes_by_file, kind="stable")
    steps = rows[~unplaced[rows]]
    shuffled = ((np.diff(episodes_by_file[steps]) == 0) & (np.diff(keys[steps]) < 0)).any()
    early = unplaced[rows[:-1]] & (np.diff(episodes_by_file[rows]) == 0)
    if not shuffled and early.any():
        problem = ", but its episode goes on. Fill it in, or delete the row."
        raise sheets.error(rows[early.argmax()], name, problem)
    return keys + unplaced
