"""Reads a column of dates, times or numbers as the order of its rows in time."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from dateutil import parser

from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.table import Sheets

_CLOCK = re.compile(
    r"(?:^|[\sT_,]+)(?P<hour>\d{1,2})(?=:|[-\s]?[ap]\.?m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r"[-\s]?(?:(?P<half>[ap])\.?m\.?)?\s*(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$",
    re.IGNORECASE,
)
# The ways to read 01/02/03, as the first two parts of a date. The year comes first only if nothing else fits.
DateOrder = tuple[str, str]
_DAY_FIRST = ("day", "month")
_MONTH_FIRST = ("month", "day")
_YEAR_FIRST = ("year", "month")
DAY = 86_400  # seconds
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_FORMAT_ADVICE = " Set dataset.time_format, such as %d/%m/%Y %H:%M."


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Completes a year of two digits as strptime does. dateutil's century moves with today's date."""
        if year > 99:
            return year
        return year + (1900 if year > 68 else 2000)


_PARSER = parser.parser(_Calendar())


class Times(NamedTuple):
    """The time of each row."""

    ranks: np.ndarray  # numbers that sort exactly as the times do
    readings: list[np.ndarray]  # the times as floats; twice, if the day or the month may come first
    dated: bool  # the readings are seconds since 1970

    @property
    def dates(self) -> np.ndarray | None:
        """Seconds since 1970, or None for mere numbers or times of day. 202403 stands for its month's or week's start.

        Where 01/02 to 01/12 may be months or days, they are taken for months. The order is the same either way.
        """
        if self.dated:
            seconds = max(self.readings, key=np.ptp)
            return seconds if np.abs(seconds).max() > 2 * DAY else None
        years, periods = np.divmod(self.ranks, 100)
        if years.min() < 1900 or years.max() >= 2100 or periods.min() < 1 or periods.max() > 53:
            return None
        new_years = (years.astype(int) - 1970).astype("datetime64[Y]")
        starts = new_years + (periods.astype(int) - 1).astype(
            f"timedelta64[{'M' if periods.max() <= 12 else 'W'}]"
        )
        return starts.astype("datetime64[s]").astype(float)


def looks_like_time(cell: str) -> bool:
    return any(_microseconds(cell, order) is not None for order in (_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST))


def read_times(sheets: Sheets, name: str, time_format: str | None, clock: str | None = None) -> Times:
    """Returns the times in the column `name`. `clock` is a second column, for the time of day.

    Raises `InputError` if a cell is no time, or if the rows' order depends on how the dates are read.
    """
    cells, cell_of_row = sheets.distinct(name)
    if "" in cells:
        row = (cell_of_row == cells.index("")).argmax()
        raise sheets.error(row, name, ", so the row has no place in time.")
    if clock:
        clocks, clock_of_row = sheets.distinct(clock)
        pair_of_row = cell_of_row.astype(np.int64) * len(clocks) + clock_of_row
        pairs, cell_of_row = np.unique(pair_of_row, return_inverse=True)
        cells = [f"{cells[pair // len(clocks)]} {clocks[pair % len(clocks)]}" for pair in pairs.tolist()]
    if time_format:
        return _formatted_times(sheets, name, cells, cell_of_row, time_format)

    # Whole numbers are kept whole, since float64 cannot tell nanoseconds apart.
    with suppress(pa.ArrowInvalid):
        return _numeric_times(pa.array(cells).cast(pa.int64()).to_numpy(), cell_of_row)
    for iso_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            nanoseconds = pa.array(cells).cast(iso_type).cast(pa.int64()).to_numpy()[cell_of_row]
            return Times(nanoseconds, [nanoseconds / 1e9], dated=True)
    if not clock:
        values = numbers(sheets, name).values
        if np.isfinite(values).all():
            return _numeric_times(values, np.arange(len(values)))
    return _written_times(sheets, name, cells, cell_of_row)


def _formatted_times(
    sheets: Sheets, name: str, cells: list[str], cell_of_row: np.ndarray, time_format: str
) -> Times:
    microseconds = []
    for index, cell in enumerate(cells):
        try:
            time = datetime.strptime(cell, time_format)
        except (ValueError, re.error):
            row = (cell_of_row == index).argmax()
            raise sheets.error(row, name, f", which does not fit {time_format}.") from None
        microseconds.append((time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND)
    ranks = np.array(microseconds)[cell_of_row]
    return Times(ranks, [ranks / 1e6], dated=True)


def _numeric_times(values: np.ndarray, value_of_row: np.ndarray) -> Times:
    """Returns the times of numbers, which may be dates: 20240131, the month or week 202401, or a Unix time."""
    ranks = values[value_of_row]
    low = values.min()
    high = values.max()
    last_digits = values % 100
    if not (values % 1).any() and last_digits.min() >= 1 and last_digits.max() <= 53:
        if low > 1900_00 and high < 2100_00:
            periods_per_year = 12 if last_digits.max() <= 12 else 52
            periods = (values // 100 * periods_per_year + last_digits).astype(float)
            return Times(ranks, [periods[value_of_row]], dated=False)
        if low > 1900_00_00 and high < 2100_00_00 and last_digits.max() <= 31:
            months = (values // 10_000 - 1970) * 12 + values // 100 % 100 - 1
            first_days = months.astype(int).astype("datetime64[M]").astype("datetime64[D]").astype(float)
            days = first_days + last_digits - 1
            return Times(ranks, [days[value_of_row] * DAY], dated=True)
    for per_second in (1, 1e3, 1e6, 1e9):
        if 5e8 * per_second < low and high < 4e9 * per_second:  # from 1985 to 2096
            return Times(ranks, [(values / per_second)[value_of_row]], dated=True)
    return Times(ranks, [(values - low).astype(float)[value_of_row]], dated=False)


def _written_times(sheets: Sheets, name: str, cells: list[str], cell_of_row: np.ndarray) -> Times:
    """Returns the times of dates as people write them, in each order of day and month that fits all cells."""
    attempts = [_read_until_misfit(cells, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    if max(map(len, attempts)) < len(cells):
        attempts.append(_read_until_misfit(cells, _YEAR_FIRST))
    furthest = max(map(len, attempts))
    if furthest < len(cells):
        row = (cell_of_row == furthest).argmax()
        raise sheets.error(row, name, f", not a time like the others.{_FORMAT_ADVICE}")

    readings = [np.array(times) for times in attempts if len(times) == len(cells)]
    ranks = [np.unique(times, return_inverse=True)[1][cell_of_row] for times in readings]
    disputed = ranks[0] != ranks[-1]
    if disputed.any():
        problem = ", which may give the day or the month first; the rows' order depends on it."
        raise sheets.error(disputed.argmax(), name, problem + _FORMAT_ADVICE)
    return Times(ranks[0], [times[cell_of_row] / 1e6 for times in readings], dated=True)


def _read_until_misfit(cells: list[str], order: DateOrder) -> list[int]:
    """Returns the times of the cells before the first that cannot be read in this order."""
    times = []
    for cell in cells:
        time = _microseconds(cell, order)
        if time is None:
            break
        times.append(time)
    return times


def _microseconds(cell: str, order: DateOrder) -> int | None:
    """Returns a cell's time since 1970, or None if it holds none.

    dateutil gets only the date, which repeats and so is cached. On times of day it is many times slower than
    `_CLOCK`, and it reads UTC+01 as an hour behind UTC. Arrow's strptime takes no fractions of a second.
    """
    clock = _CLOCK.search(cell)
    if not clock:
        return _midnight(cell, order)
    midnight = _midnight(cell[: clock.start()], order) if clock.start() else 0
    if midnight is None:
        return None

    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] in "pP" else 0)
    minutes = hour * 60 + int(clock["minute"] or 0)
    if clock["sign"]:
        offset = int(clock["hours"]) * 60 + int(clock["minutes"] or 0)
        minutes -= offset if clock["sign"] == "+" else -offset
    seconds = minutes * 60 + float((clock["second"] or "0").replace(",", "."))
    return midnight + round(seconds * 1e6)


@lru_cache(4096)
def _midnight(date: str, order: DateOrder) -> int | None:
    """Returns the microseconds since 1970 at which a day begins, or None if the text is no date in this order."""
    date = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", date.lower())
    words = " ".join(re.sub(r"[-/.,]", " ", date).split())
    # dateutil would fill in whatever is missing, so only a month with its year or a whole date gets there.
    if not re.fullmatch(r"\d{4} \d\d?|[a-z]+ \d{4}|(?:[a-z]+|\d{1,4}) (?:[a-z]+|\d\d?) \d{1,4}", words):
        return None
    names_month = bool(re.search("[a-z]", words))
    if re.match(r"\d{4}", words):
        order = _YEAR_FIRST
    elif names_month:
        order = _DAY_FIRST
    try:
        day = _PARSER.parse(words, datetime.min, dayfirst=order == _DAY_FIRST, yearfirst=order == _YEAR_FIRST)
    except ValueError:
        return None
    if day.year < 1000:
        return None
    if not names_month:
        # dateutil silently swaps a day and a month that do not fit.
        for word, part in zip(words.split(), order, strict=False):
            if int(word) % 100 != getattr(day, part) % 100:
                return None
    return (day.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
