"""Leaves out the rows of flat arrays that were written twice, without reading large arrays into memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hvd_rl.datasets.episodes.steps import differing
from hvd_rl.datasets.notes import WRITTEN_TWICE, Notes
from hvd_rl.datasets.schema.arrays import ArrayFile
from hvd_rl.datasets.schema.clues.repeats import repeated_rows
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.values import nested_leaves

_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class _ChosenRows:
    """Some rows of a stored array, in ascending order."""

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
        blocks = np.split(rows, np.flatnonzero(np.diff(rows // block_rows)) + 1) if len(rows) else []
        parts = [
            np.asarray(self.array[int(block[0]) : int(block[-1]) + 1])[block - block[0]] for block in blocks
        ]
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


def without_repeats(file: ArrayFile, roles: Roles, notes: Notes) -> ArrayFile:
    """Returns the file without the rows that repeat a step in every array, and counts them as dropped."""
    count, *_ = file.shape(roles[Role.ACTION]) or (0,)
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
    kept = np.flatnonzero(~repeated)

    def chosen(array: Any) -> Any:
        if isinstance(array, Mapping):
            return {key: chosen(member) for key, member in array.items()}
        return _ChosenRows(array, kept) if array is not None and array.shape[:1] == (count,) else array

    def shape(key: str) -> tuple[int, ...] | None:
        stored = file.shape(key)
        return (len(kept), *stored[1:]) if stored and stored[0] == count else stored

    return replace(file, load=lambda key: chosen(file.load(key)), shape=shape)
