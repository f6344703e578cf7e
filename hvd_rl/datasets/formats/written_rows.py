"""Gives the rows of flat arrays as they were written, and each once, without reading large arrays into memory."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import differing
from hvd_rl.datasets.notes import WRITTEN_TWICE, Notes
from hvd_rl.datasets.schema.arrays import ArrayFile
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.clues.repeats import repeated_rows
from hvd_rl.datasets.schema.end_rules import marks_end
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.values import nested_leaves

EPISODE_FLAGS = (Role.TERMINATED, Role.TRUNCATED, Role.DONE)  # which may be stated once for a whole episode

_BLOCK_BYTES = 16 << 20
# What replay buffers call the row that they write next, and the number of rows that they hold.
_POINTER = re.compile(
    r"(write|next|buffer|mem)?(ptr|pointer|pos|position|cursor|cntr)|(write|next)(idx|index)"
)
_SIZE = re.compile(r"(current|curr|buffer)?(size|count|len|length)")
_VALIDITY = re.compile(r"(attention|loss|step|pad|padding)?masks?|(is)?(valid|pad|padding|padded)s?|filled")
_SCREENED_ROWS = 5000
_PADDING = "the row only pads its episode to the length of the others"
_NEVER_WRITTEN = "the row is all zeros, in the part of a replay buffer that was never written"


@dataclass(frozen=True)
class _ChosenRows:
    """Some rows of a stored array, in runs that ascend."""

    array: Any
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.array.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, chosen: slice) -> np.ndarray:
        rows = self.rows[chosen]
        block_rows = max(1, _BLOCK_BYTES // max(1, self.dtype.itemsize * math.prod(self.shape[1:])))
        ends_block = (np.diff(rows // block_rows) != 0) | (np.diff(rows) < 0)
        blocks = np.split(rows, np.flatnonzero(ends_block) + 1) if len(rows) else []
        parts = [
            np.asarray(self.array[int(block[0]) : int(block[-1]) + 1])[block - block[0]] for block in blocks
        ]
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


def in_written_order(file: ArrayFile, roles: Roles, notes: Notes) -> ArrayFile:
    """Returns a saved replay buffer from its oldest row on, without the rows that it has yet to fill."""
    count = _step_count(file, roles)
    if count < 2:
        return file
    pointers = _scalars(file, _POINTER)
    filled = _filled_rows(file, roles, count, stated=[*pointers, *_scalars(file, _SIZE)])
    if filled < count:
        notes.drop(_NEVER_WRITTEN, count - filled)
        return with_rows(file, count, np.arange(filled))
    if len(pointers) == 1 and pointers[0] % count:
        return with_rows(file, count, np.roll(np.arange(count), -pointers[0]))
    return file


def without_padding(file: ArrayFile, roles: Roles, settings: ReadingSettings, notes: Notes) -> ArrayFile:
    """Returns the file without the rows that fill each episode up to one length."""
    count = _step_count(file, roles)
    rewards = file.numbers(roles.payoff or "", count)
    if rewards is None or np.count_nonzero(np.nan_to_num(rewards) == 0) < FEWEST_ROWS:
        return file
    ended = _ended_rows(file, roles, count)
    for is_padding, is_stated in _possible_paddings(file, roles, np.nan_to_num(rewards) == 0):
        length = _padded_length(is_padding)
        if not length:
            continue
        is_last_step = ~is_padding & np.append(is_padding[1:], False)
        if not (is_stated or ended[is_last_step].all()):
            continue
        is_full = ~is_padding & (np.arange(count) % length == length - 1)
        ends_show = roles.successors or roles.has_any(Role.EPISODE, Role.STEP, *BOUNDARY_MARKS)
        problem = (
            f"{file.path}: its episodes are padded to {length} rows, and some have no flag at their end."
        )
        if not (ends_show or ended[is_last_step].all()):
            notes.doubt(f"{problem} Add an array `truncated` that is 1 on their last steps.")
        elif not (ends_show or ended[is_full].all() or settings.time_limit_steps):
            notes.doubt(f"{problem} If that is a time limit, set dataset.time_limit_steps={length}.")
        notes.drop(_PADDING, is_padding.sum())
        return with_rows(file, count, np.flatnonzero(~is_padding))
    return file


def with_flags_on_last_row(file: ArrayFile, roles: Roles) -> ArrayFile:
    """Returns the file of one episode with an array for each end flag that it has as a single value."""
    count = _step_count(file, roles)
    keys = [roles[role] for role in EPISODE_FLAGS if role in roles and file.shape(roles[role]) == ()]
    flags = {key: (np.arange(count) == count - 1) * np.asarray(file.load(key)) for key in keys}
    return replace(
        file,
        load=lambda key: flags[key] if key in flags else file.load(key),
        shape=lambda key: (count,) if key in flags else file.shape(key),
    )


def with_observations_paired(file: ArrayFile, roles: Roles) -> ArrayFile | None:
    """Returns the file with an observation for each step, if it has one more for each episode, or one more in all.

    An episode's further one becomes its last successor. Returns None for a file that has no such rows.
    """
    count = _step_count(file, roles)
    if roles.successors or not count:
        return None
    stored_counts = {rows for key in roles.features for rows in _row_counts(file, key)}
    stored_count = stored_counts.pop() if len(stored_counts) == 1 else count
    if stored_count == count or file.numbers(roles.payoff or "", count) is None:
        return None
    last = _ended_rows(file, roles, count)
    if Role.EPISODE in roles and (ids := file.numbers(roles[Role.EPISODE], count)) is not None:
        last = np.append(ids[1:] != ids[:-1], True)
    rows = np.arange(count) + np.append(0, last[:-1].cumsum())
    if stored_count != rows[-1] + 2 or not last[-1]:
        # In one unbroken stream, the row after an end is the next episode's first, and no successor.
        return with_rows(file, stored_count, np.arange(count)) if stored_count == count + 1 else None

    now = with_rows(file, stored_count, rows)
    after = with_rows(file, stored_count, rows + 1)
    successors = {f"next_{key}": key for key in roles.features}
    return replace(
        file,
        keys=[*file.keys, *successors],
        load=lambda key: after.load(successors[key]) if key in successors else now.load(key),
        shape=lambda key: now.shape(successors.get(key, key)),
    )


def _step_count(file: ArrayFile, roles: Roles) -> int:
    count, *_ = file.shape(roles[Role.ACTION]) or (0,)
    return count


def _ended_rows(file: ArrayFile, roles: Roles, count: int) -> np.ndarray:
    return np.any([np.zeros(count, bool), *flagged_ends(file, roles, count).values()], axis=0)


def _row_counts(file: ArrayFile, key: str) -> list[int]:
    """Returns the number of rows of the key's array, or of each array in its dict."""
    if shape := file.shape(key):
        return [shape[0]]
    return [leaf.shape[0] for _, leaf in nested_leaves(file.load(key)) if leaf is not None and leaf.shape]


def flagged_ends(file: ArrayFile, roles: Roles, count: int) -> dict[Role, np.ndarray]:
    """Returns the rows that each of the file's flags marks as an end."""
    return {
        role: marks_end(role, values)
        for role in END_FLAGS
        if role in roles and (values := file.numbers(roles[role], count)) is not None
    }


def _possible_paddings(
    file: ArrayFile, roles: Roles, unrewarded: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields sets of rows without rewards, and whether an array such as `mask` marks them. Else they are all zeros."""
    count = len(unrewarded)
    for key in roles.columns(Role.UNUSED):
        if _VALIDITY.fullmatch(name_key(key)) and (values := file.numbers(key, count)) is not None:
            for marked in (values == 0, values != 0):
                if marked.any() and unrewarded[marked].all():
                    yield marked, True
    is_zero = unrewarded.copy()
    for key in [roles[Role.ACTION], *roles.features]:
        for _, leaf in nested_leaves(file.load(key)):
            if leaf is None or leaf.shape[:1] != (count,):
                continue
            for first, block in row_blocks(leaf):
                is_zero[first : first + len(block)] &= ~block.reshape(len(block), -1).any(axis=1)
                if first + len(block) >= _SCREENED_ROWS and not is_zero[: first + len(block)].any():
                    return  # Padding would have shown by now, and the rest need not be read.
    yield is_zero, False


def _padded_length(is_padding: np.ndarray) -> int | None:
    """Returns the length at whose multiples all runs of these rows stop, if they are several, and not single rows."""
    stops = 1 + np.flatnonzero(is_padding & ~np.append(is_padding[1:], False))
    if len(stops) < 3 or is_padding.sum() < max(FEWEST_ROWS, len(stops) + 1):
        return None
    length = int(np.gcd.reduce([*stops, len(is_padding)]))
    return length if length > 2 and not is_padding[::length].any() else None


def row_blocks(array: Any, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the rows from `start` on in blocks, each with the number of its first."""
    count = array.shape[0]
    block_rows = max(1, _BLOCK_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    for first in range(start, count, block_rows):
        yield first, np.asarray(array[first : min(count, first + block_rows)])


def _scalars(file: ArrayFile, names: re.Pattern[str]) -> list[int]:
    keys = [key for key in file.keys if names.fullmatch(name_key(key)) and file.shape(key) in ((), (1,))]
    values = [np.asarray(file.load(key)).item() for key in keys]
    return [value for value in values if type(value) is int and value > 0]


def _filled_rows(file: ArrayFile, roles: Roles, count: int, stated: list[int]) -> int:
    """Returns the row from which on all is zero, if the file states that number or the zeros are too many for steps."""
    rewards = file.numbers(roles.payoff or "", count)
    if rewards is None or rewards[-1]:
        return count
    filled = 0
    observed_size = 0
    for key in [roles.payoff or "", roles[Role.ACTION], *roles.features]:
        for _, leaf in nested_leaves(file.load(key)):
            if leaf is None or leaf.shape[:1] != (count,):
                continue
            filled = _end_of_nonzero_rows(leaf, filled)
            if filled == count:
                return count
            observed_size += math.prod(leaf.shape[1:]) if key in roles.features else 0
    if confirmed := [size for size in stated if filled <= size < count]:
        return min(confirmed)
    # A single number that stays 0 may be a state in which the agent has come to rest.
    return filled if filled and count - filled >= FEWEST_ROWS and observed_size > 1 else count


def _end_of_nonzero_rows(array: Any, start: int) -> int:
    """Returns the row after the last that is not all zeros, and at least `start`."""
    count = array.shape[0]
    if np.asarray(array[count - 1 : count]).any():
        return count
    end = start
    for first, block in row_blocks(array, start):
        nonzero = np.flatnonzero(block.reshape(len(block), -1).any(axis=1))
        if len(nonzero):
            end = first + int(nonzero[-1]) + 1
    return end


def without_repeats(file: ArrayFile, roles: Roles, notes: Notes) -> ArrayFile:
    """Returns the file without the rows that repeat a step in every array, and counts them as dropped."""
    count = _step_count(file, roles)
    steps = file.numbers(roles[Role.STEP], count) if Role.STEP in roles else None
    if steps is None:
        return file
    ids = file.numbers(roles[Role.EPISODE], count) if Role.EPISODE in roles else None
    observed = [*roles.features, *roles.successors.values()]
    keys = sorted(
        {*observed, *(key for key in file.keys if (file.shape(key) or ())[:1] == (count,))},
        key=lambda key: (key in observed, key),
    )

    def are_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # Without ids, the same step far away is another episode's, and need not be read.
        equal = (second == first + 1) | (ids is not None)
        for key in keys:
            for _, leaf in nested_leaves(file.load(key)) if equal.any() else ():
                if leaf is not None and leaf.shape[:1] == (count,):
                    rows, index = np.unique([first[equal], second[equal]], return_inverse=True)
                    equal[equal.copy()] = ~differing(*_ChosenRows(leaf, rows)[:][index.reshape(2, -1)])
        return equal

    repeated = repeated_rows(np.zeros(count, int), ids, steps, [], are_equal)
    if not repeated.any():
        return file
    notes.drop(WRITTEN_TWICE, repeated.sum())
    return with_rows(file, count, np.flatnonzero(~repeated))


def with_rows(file: ArrayFile, count: int, kept: np.ndarray) -> ArrayFile:
    """Returns the file with only these rows of each array that has `count`."""

    def chosen(array: Any) -> Any:
        if isinstance(array, Mapping):
            return {key: chosen(member) for key, member in array.items()}
        return _ChosenRows(array, kept) if array is not None and array.shape[:1] == (count,) else array

    def shape(key: str) -> tuple[int, ...] | None:
        stored = file.shape(key)
        return (len(kept), *stored[1:]) if stored and stored[0] == count else stored

    return replace(file, load=lambda key: chosen(file.load(key)), shape=shape)
