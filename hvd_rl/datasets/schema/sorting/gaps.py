"""Finds skipped periods in a table whose rows are evenly spaced in time."""

from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.tables.times import DAY, Times

_WEEK = 7 * DAY
_TOLERANCE = 0.12  # months have 28 to 31 days
_EVEN_SHARE = 0.6  # of the intervals have to be one period, for the times to count as evenly spaced
_LONG_PERIODS = 1.5  # an interval of more periods than this skips one
_RECURRENCES = 3  # a break that comes this often is part of the schedule
_MONDAY = 0
_FRIDAY = 4


class Spacing(NamedTuple):
    """How a table's rows are spaced in time."""

    even: bool
    long: np.ndarray  # for each row, whether the interval to the next is well above the usual

    @property
    def gaps(self) -> np.ndarray:
        """After which rows a period is skipped. Irregular times have no period to skip."""
        return self.long & self.even


def spacing_of(times: Times, rows: np.ndarray, linked: np.ndarray) -> Spacing:
    """Returns the spacing of `rows`, which are in order. `linked` says of each whether its episode goes on."""
    spacings = [_spacing(reading[rows], linked, times.dated) for reading in times.readings]
    # The most regular reading wins: 11/01, 12/01 and 01/01 are even only if the month comes first.
    return min(spacings, key=lambda spacing: (spacing.long.sum(), not spacing.even))


def _spacing(times: np.ndarray, linked: np.ndarray, dated: bool) -> Spacing:
    intervals = np.where(linked, np.append(np.diff(times), np.nan), np.nan)
    positive = intervals[intervals > 0]
    if not len(positive):
        return Spacing(even=False, long=np.zeros(len(times), bool))
    period = np.quantile(positive, 0.5, method="lower")
    long = intervals > _LONG_PERIODS * period
    if dated and period <= DAY * (1 + _TOLERANCE) and long.any():
        long[long] = ~_scheduled_breaks(times[~np.isnan(times)], times[long], intervals[long], period)
    usual = np.count_nonzero(np.abs(positive / period - 1) <= _TOLERANCE)
    scheduled = np.count_nonzero(positive > _LONG_PERIODS * period) - long.sum()
    return Spacing(even=bool(usual + scheduled >= _EVEN_SHARE * len(positive)), long=long)


def _scheduled_breaks(
    times: np.ndarray, starts: np.ndarray, lengths: np.ndarray, period: float
) -> np.ndarray:
    """Returns which of these breaks are nights or weekends at which the log never has a row."""
    weekend = (_weekday(starts) == _FRIDAY) & (_weekday(starts + lengths) == _MONDAY) & (lengths < 4 * DAY)
    scheduled = weekend & (_weekday(times) <= _FRIDAY).all()
    for cycle in (DAY, _WEEK):
        if cycle <= _LONG_PERIODS * period:
            continue
        # A slot is a period's place in the cycle, such as the hour of the day.
        slots = round(cycle / period)
        used_slots = np.unique(np.round(times % cycle / period) % slots)
        skipped_slot = np.round((starts + period) % cycle / period) % slots
        # A break of the same slot and length has to come back on other days, or in other weeks.
        slot_and_length = skipped_slot * slots + np.round(np.minimum(lengths, cycle) / period)
        kinds = np.unique(slot_and_length, return_inverse=True)[1]
        kinds_by_cycle, _ = np.unique([kinds, starts // cycle], axis=1)
        recurrences = np.bincount(kinds_by_cycle.astype(int))[kinds]
        scheduled |= ~np.isin(skipped_slot, used_slots) & (recurrences >= _RECURRENCES) & (lengths < cycle)
    return scheduled


def _weekday(seconds: np.ndarray) -> np.ndarray:
    return (seconds // DAY + 3) % 7  # 1970 began on a Thursday.
