"""Tells whether the flag of an end is on the next episode's first row, as CleanRL stores its `dones`."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS, is_no_coincidence

_JUMPS = 0.05  # the share of the changes within episodes that count as jumps
_LOG_ODDS = 8.5  # against chance, which three flags just reach
_MOST_ENVS = 256

LATE_FLAGS = "each flag is on the first row of the next episode"
WHICH_ROW = (
    "If a flag says that the step before its row ended an episode, as CleanRL's `dones` do, set "
    "dataset.flag_row=first. If it is on the episode's last row, set dataset.flag_row=last."
)


@dataclass(frozen=True)
class FlaggedRows:
    """What lies around a log's flagged rows. The counts of several files add up."""

    flags: int = 0
    reset_before: int = 0  # an episode starts at the row
    hint_before: int = 0  # one may, so these include those
    stark_before: int = 0  # the observation jumps there as it does nowhere else
    reset_after: int = 0

    def __add__(self, other: "FlaggedRows") -> "FlaggedRows":
        return FlaggedRows(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def are_first(self) -> bool:
        return self._is_telling(self.reset_before) and self.reset_before >= 0.6 * self.flags

    @property
    def may_be_first(self) -> bool:
        return self._is_telling(self.hint_before) or 0 < self.flags == self.stark_before

    @property
    def is_undecided(self) -> bool:
        """Whether these flags do not show that they are on first rows, and do not speak against it either."""
        return not self.are_first and self.hint_before >= self.reset_after

    def _is_telling(self, count: int) -> bool:
        if count <= max(3 * self.reset_after, 4 * _JUMPS * self.flags):
            return False
        sides = [(count, _JUMPS), (self.flags - count, 1 - _JUMPS)]
        return sum(rows * math.log(rows / self.flags / share) for rows, share in sides if rows) > _LOG_ODDS


def flags_are_on_first_rows(ended: np.ndarray, last: np.ndarray) -> bool:
    """Returns whether every flag is where ids or steps start again, which they do after the `last` rows."""
    goes_on = ended[1:-1] & ~last[1:-1] & ~last[2:]  # The second row might be a final observation.
    return bool(goes_on.any() and last[:-1][ended[1:]].all())


def count_flagged_rows(ended: np.ndarray, last: np.ndarray, observations: np.ndarray) -> FlaggedRows:
    """Counts where the resets lie. `last` is by ids or steps, and `observations` are those of the first rows."""
    if len(ended) < FEWEST_ROWS:
        return FlaggedRows()
    if flags_are_on_first_rows(ended, last):
        count = int(ended[1:].sum())
        return FlaggedRows(count, count, count, count)
    ended, last = ended[: len(observations)], last[: len(observations)]
    rows = 1 + np.flatnonzero(ended[1:-1] & ~ended[:-2] & ~ended[2:] & ~last[:-2])
    inner = ~ended[:-1] & ~ended[1:] & ~last[:-1]
    if not len(rows) or inner.sum() < FEWEST_ROWS:
        return FlaggedRows()

    jumps, constants_change = _jumps(observations, inner)
    usual = np.quantile(jumps[inner], 1 - _JUMPS, method="higher") * 1.001
    at_start = (observations == observations[0]).all(axis=1)
    after = (jumps[rows] > usual) | constants_change[rows] | last[rows]
    after |= at_start[rows + 1].all() and not at_start[rows].all()
    before = (jumps[rows - 1] > usual) & ~after
    hints = before | (constants_change[rows - 1] & ~after)
    if at_start[rows].all() and not at_start[rows + 1].all():
        hints |= is_no_coincidence(at_start.mean(), len(rows))
    stark = before & (jumps[rows - 1] > 2 * jumps[inner].max())
    return FlaggedRows(len(rows), *(int(kind.sum()) for kind in (before, hints, stark, after)))


def _jumps(observations: np.ndarray, inner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns how far each row is from the next, in `inner` steps, and whether what those keep has changed."""
    values = np.where(np.isfinite(observations), observations, np.nan).astype(float).clip(-1e100, 1e100)
    changes = np.nan_to_num(np.diff(values, axis=0))
    # A clock or a running total is never reset.
    sizes = np.abs(changes[:, (changes > 0).any(axis=0) & (changes < 0).any(axis=0)])
    scales = np.sqrt((sizes[inner] ** 2).mean(axis=0))
    moves = scales > 0
    return (sizes[:, moves] / scales[moves]).max(axis=1, initial=0), sizes[:, ~moves].any(axis=1)


def last_rows_of_envs(ended: np.ndarray, last: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """Returns the rows after which another env's follow, so that a flag in the next row is not about them.

    Unless ids say so, they show as jumps at equal distances, since the envs of a rollout take equally many steps.
    """
    if last[:-1].any() and not flags_are_on_first_rows(ended, last):
        return last
    seams = np.zeros_like(ended)
    inner = ~ended[1 : len(observations)]
    if last[:-1].any() or inner.sum() < FEWEST_ROWS:
        return seams
    jumps, _ = _jumps(observations, inner)
    as_large = inner.sum() - np.sort(jumps[inner]).searchsorted(jumps / 1.001)
    # By chance, the logarithm is -1 on average. A jump before a flag says nothing.
    surprise = np.where(inner, -np.log(np.maximum(as_large, 1) / inner.sum()) - 3, 0)
    most = min(_MOST_ENVS, len(ended) // FEWEST_ROWS)
    lengths = [len(ended) // envs for envs in range(2, most + 1) if len(ended) % envs == 0]
    scores = {length: surprise[length - 1 :: length].sum() for length in lengths}
    if scores and max(scores.values()) > 2:
        length = max(scores, key=scores.__getitem__)
        seams[length - 1 :: length] = True
    return seams


def one_row_earlier(flagged: np.ndarray, seams: np.ndarray) -> np.ndarray:
    return np.append(flagged[1:], False) & ~seams
