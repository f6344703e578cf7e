"""Reads cells that say which actions a row allows: `call|email`, a list of actions, or a list of flags."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.guards import listing, require_memory
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import TEXT, Sheets
from hvd_rl.specs.spaces import ActionSpec

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_MOST_ENTRIES_COMPARED = 100
_SLIP_SHARE = 0.05  # An entry in more rows than this is meant as it is written.
_CHANCE = 1e-3  # below which it is no accident that some rows all take one action


class CellLists:
    """The different lists in a column, or in the columns `name[0]`, `name[1]`... that a list was spread over."""

    def __init__(self, sheets: Sheets, names: Sequence[str], actions: Sequence[str]) -> None:
        self._name = names[0]
        if len(names) == 1:
            cells, self.list_of_row = sheets.distinct(names[0])
        else:
            joined = pc.binary_join_element_wise(*map(sheets.text, names), pa.scalar("|", TEXT))
            encoded = joined.dictionary_encode().combine_chunks()
            cells = encoded.dictionary.to_pylist()
            self.list_of_row = encoded.indices.to_numpy()
        # Commas and semicolons also separate, unless an action has one in its name.
        separators = "|" + "".join(mark for mark in ",;" if not any(mark in action for action in actions))
        labels = set(actions)
        self.lists = [_split(cell, separators, labels) for cell in cells]

    @property
    def longest(self) -> int:
        return max(map(len, self.lists))

    @property
    def entries(self) -> list[str]:
        """The different entries of all lists, sorted."""
        return sorted({entry for entries in self.lists for entry in entries})

    def are_flags(self, actions: Sequence[str] = ("0", "1")) -> bool:
        """Returns whether the lists hold a flag for each action, rather than the allowed actions.

        `[0, 1]` may be either. The column's name tells, or a repeated entry, or that no action is called so.
        """
        filled = [entries for entries in self.lists if entries]
        if len({len(entries) for entries in filled}) != 1:
            return False
        if not all(entry.casefold() in _FLAGS for entries in filled for entry in entries):
            return False
        return (
            "mask" in name_key(self._name)
            or any(len(set(entries)) < len(entries) for entries in filled)
            or not any(action.casefold() in _FLAGS for action in actions)
        )


def _split(cell: str, separators: str, labels: set[str]) -> list[str]:
    if cell in labels:
        return [cell]
    parts = []
    if bracketed := re.fullmatch(r"[\[{](.*)[\]}]", cell):  # as Python, NumPy or PostgreSQL print a list
        cell = bracketed[1]
        parts = [text for _, text in re.findall(r"(['\"])(.*?)\1", cell)]
    if not parts:
        parts = re.split(f"[{separators}]", cell)
    return [part for part in map(str.strip, parts) if part in labels or part.casefold() not in NO_ACTION]


def read_masks(
    sheets: Sheets, names: Sequence[str], action: ActionSpec, notes: Notes, taken: np.ndarray | None = None
) -> np.ndarray:
    """Returns which actions each row allows, as bool [rows, actions].

    An empty cell rules nothing out, and a row that allows only actions which `action` lacks is all false.
    `taken` holds the actions of a log, with NaN for none. They may show that a cell means something else.
    """
    name = names[0]
    cells = CellLists(sheets, names, action.names)
    require_memory("the table of allowed actions", [len(sheets), action.count])
    masks = np.zeros((len(cells.lists), action.count), bool)
    is_empty = np.array([not entries for entries in cells.lists])
    empty_rows = is_empty[cells.list_of_row]
    first_filled_row = (~empty_rows).argmax()

    if cells.are_flags(action.names):
        if cells.longest != action.count:
            problem = f", in a list of {cells.longest} flags for the actions {listing(action.names)}."
            raise sheets.error(first_filled_row, name, problem)
        masks[~is_empty] = [[_FLAGS[flag.casefold()] for flag in flags] for flags in cells.lists if flags]
    else:
        unknown = _mark_listed_actions(masks, cells, action.names)
        if unknown and not masks.any():
            problem = f", and no row allows one of the actions {listing(action.names)}. Separate them with |."
            raise sheets.error(first_filled_row, name, problem)
        if taken is not None:
            _doubt_slips(sheets, name, cells, unknown, action.names, notes)
        if unknown:
            notes.warn(
                f"{sheets.first.file}: `{name}` allows {listing(unknown)}, which the log never took, and so "
                f"neither will the policy. Its actions are {listing(action.names)}."
            )

    masks[is_empty] = True
    if taken is not None:
        _doubt_empty_cells(sheets, name, empty_rows, taken, notes)
    return masks[cells.list_of_row]


def _doubt_slips(
    sheets: Sheets, name: str, cells: CellLists, unknown: list[str], actions: Sequence[str], notes: Notes
) -> None:
    """Doubts an entry that is no action, but a mistyped one or several without a separator."""
    for entry in unknown[:_MOST_ENTRIES_COMPARED]:
        words = re.split(r"[\s/&]+", entry)
        is_code = any(map(str.isdigit, entry))  # `offer12` is no slip for `offer1`
        similar = [] if is_code else get_close_matches(entry, actions, n=1, cutoff=0.8)
        rows = np.array([entry in entries for entries in cells.lists])[cells.list_of_row]
        if len(words) > 1 and (indices_among(words, actions) >= 0).all():
            notes.doubt(str(sheets.error(rows.argmax(), name, ". Separate the actions with |.")))
        elif similar and rows.mean() < _SLIP_SHARE:
            problem = f", but the action is {similar[0]!r}. If {entry!r} is another, list all in dataset.action_labels."
            notes.doubt(str(sheets.error(rows.argmax(), name, problem)))


def _doubt_empty_cells(
    sheets: Sheets, name: str, empty_rows: np.ndarray, taken: np.ndarray, notes: Notes
) -> None:
    """Doubts empty cells whose rows all take one action, as if nothing else was allowed there."""
    acted = ~np.isnan(taken)
    unstated = empty_rows & acted
    stated = acted & ~empty_rows
    if unstated.sum() < 3 or len(np.unique(taken[unstated])) > 1 or not stated.any():
        return
    usual_share = np.mean(taken[stated] == taken[unstated][0])
    if usual_share ** unstated.sum() < _CHANCE:
        problem = (
            f", and all {unstated.sum():,} such rows take the same action. An empty cell allows every action, so "
            "write the allowed ones in those cells, or leave the column out with dataset.columns.ignore."
        )
        notes.doubt(str(sheets.error(unstated.argmax(), name, problem)))


def _mark_listed_actions(masks: np.ndarray, cells: CellLists, actions: Sequence[str]) -> list[str]:
    """Sets each list's actions in its row of `masks`, and returns the entries that are no action."""
    all_entries = cells.entries
    position = dict(zip(all_entries, indices_among(all_entries, actions).tolist(), strict=True))
    for mask, entries in zip(masks, cells.lists, strict=True):
        mask[[position[entry] for entry in entries if position[entry] >= 0]] = True
    return [entry for entry in all_entries if position[entry] < 0]
