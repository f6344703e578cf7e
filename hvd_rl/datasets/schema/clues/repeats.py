"""Finds the rows that were written twice, as by a queue that delivers at least once."""

from collections.abc import Callable, Sequence

import numpy as np

# Returns which of the first rows equal the second in every column.
AreEqual = Callable[[np.ndarray, np.ndarray], np.ndarray]


def repeated_rows(
    files: np.ndarray,
    ids: np.ndarray | None,
    steps: np.ndarray | None,
    times: Sequence[np.ndarray],
    are_equal: AreEqual,
) -> np.ndarray:
    """Returns the rows that equal an earlier one of their file, and by their step or time cannot be another step.

    A time shows that only where different rows of an episode hardly ever share one. NaN is a missing value.
    """
    repeated = np.zeros(len(files), bool)
    keys = [key for key in (*times, steps, ids, files) if key is not None]
    rows = np.lexsort(keys)
    tied = np.all([key[rows[1:]] == key[rows[:-1]] for key in keys], axis=0)
    earlier, later = rows[:-1][tied], rows[1:][tied]
    if not len(later):
        return repeated
    equal = are_equal(earlier, later)
    counts_steps = steps is not None and bool((steps != steps[0]).any())
    tells_rows_apart = 10 * (~equal).sum() <= equal.sum()
    if ids is None:  # The clock may start again, for an episode that runs like the first.
        tells_rows_apart &= not (
            equal & (later > earlier + 1) & (earlier <= _last_copy(earlier, later))
        ).any()
    if tells_rows_apart and (2 * equal.sum() <= len(files) or (counts_steps and ids is not None)):
        repeated[later[equal]] = True
    elif steps is not None and counts_steps:
        repeated[later[equal & (later == earlier + 1)]] = True
        is_later_step = steps > np.nanmin(steps)
        # Two first steps in a row may be two episodes, unless a later step follows and those repeat too.
        kept = np.flatnonzero(~repeated)
        goes_on = np.append(is_later_step[kept[1:]], False)[np.cumsum(~repeated) - 1]
        repeated &= is_later_step | (goes_on & (repeated & is_later_step).any())
    return repeated


def _last_copy(earlier: np.ndarray, later: np.ndarray) -> int:
    """Returns the last of the rows at the top that all tie with the first."""
    followed = earlier[later == earlier + 1]
    return int(np.setdiff1d(np.arange(len(followed) + 1), followed)[0])
