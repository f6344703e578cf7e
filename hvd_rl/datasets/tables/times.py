"""The order in time of a column of dates, times or numbers."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import Any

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
# The ways to read 01/02/03. The year comes first only if nothing else fits.
_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST = ("day", "month"), ("month", "day"), ("year", "month")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_FORMAT_ADVICE = " Set dataset.time_format, such as %d/%m/%Y %H:%M."


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As strptime does. dateutil's own century moves with today's date."""
        return year if year > 99 else year + (1900 if year > 68 else 2000)


_PARSER = parser.parser(_Calendar())


def looks_like_time(cell: str) -> bool:
    return any(_microseconds(cell, order) is not None for order in (_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST))


def time_ranks(sheets: Sheets, name: str, time_format: str | None, clock: str | None = None) -> np.ndarray:
    """Numbers that sort as the times do. `clock` is a second column, for the time of day."""
    cells, rows = sheets.distinct(name)
    if "" in cells:
        raise sheets.error((rows == cells.index("")).argmax(), name, ", so the row has no place in time.")
    if clock:
        clocks, clock_rows = sheets.distinct(clock)
        pairs, rows = np.unique(rows.astype(np.int64) * len(clocks) + clock_rows, return_inverse=True)
        cells = [f"{cells[pair // len(clocks)]} {clocks[pair % len(clocks)]}" for pair in pairs.tolist()]
    if time_format:
        times = [_formatted(cell, time_format) for cell in cells]
        if None in times:
            raise sheets.error(
                (rows == times.index(None)).argmax(), name, f", which does not fit {time_format}."
            )
        return np.array(times)[rows]
    # Whole numbers are kept whole, since float64 cannot tell nanoseconds apart.
    for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            return pa.array(cells).cast(kind).cast(pa.int64()).to_numpy()[rows]
    if not clock and np.isfinite(values := numbers(sheets, name).values).all():
        return values
    readings = [_reading(cells, order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    if max(map(len, readings)) < len(cells):
        readings.append(_reading(cells, _YEAR_FIRST))
    if (furthest := max(map(len, readings))) < len(cells):
        raise sheets.error(
            (rows == furthest).argmax(), name, f", not a time like the others.{_FORMAT_ADVICE}"
        )
    ranks = [np.unique(times, return_inverse=True)[1][rows] for times in readings if len(times) == len(cells)]
    if (differs := ranks[0] != ranks[-1]).any():
        problem = ", which may give the day or the month first; the rows' order depends on it."
        raise sheets.error(differs.argmax(), name, problem + _FORMAT_ADVICE)
    return ranks[0]


def _reading(cells: list[str], order: tuple[str, str]) -> list[Any]:
    """The times up to the first cell that cannot be read in this order."""
    return list(takewhile(lambda time: time is not None, (_microseconds(cell, order) for cell in cells)))


def _formatted(cell: str, time_format: str) -> int | None:
    try:
        time = datetime.strptime(cell, time_format)
    except (ValueError, re.error):
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def _microseconds(cell: str, order: tuple[str, str]) -> int | None:
    """dateutil gets only the day, which repeats. On whole cells it is ten times slower, and negates UTC+01."""
    if not (clock := _CLOCK.search(cell)):
        return _day(cell, order)
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "pP")
    minutes = hour * 60 + int(clock["minute"] or 0)
    if clock["sign"]:
        minutes -= int(clock["sign"] + "1") * (int(clock["hours"]) * 60 + int(clock["minutes"] or 0))
    day = _day(cell[: clock.start()], order) if clock.start() else 0
    seconds = minutes * 60 + float((clock["second"] or "0").replace(",", "."))
    return None if day is None else day + round(seconds * 1e6)


@lru_cache(4096)
def _day(text: str, order: tuple[str, str]) -> int | None:
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text.lower())
    words = " ".join(re.sub(r"[-/.,]", " ", text).split())
    # dateutil fills in what is missing, and swaps a day and a month that do not fit.
    if not re.fullmatch(r"\d{4} \d\d?|[a-z]+ \d{4}|(?:[a-z]+|\d{1,4}) (?:[a-z]+|\d\d?) \d{1,4}", words):
        return None
    order = _YEAR_FIRST if re.match(r"\d{4}", words) else _DAY_FIRST if re.search("[a-z]", words) else order
    try:
        day = _PARSER.parse(words, datetime.min, dayfirst=order == _DAY_FIRST, yearfirst=order == _YEAR_FIRST)
    except ValueError:
        return None
    stated = [] if re.search("[a-z]", words) else zip(words.split(), order, strict=False)
    if day.year < 1000 or any(int(word) % 100 != getattr(day, part) % 100 for word, part in stated):
        return None
    return (day.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
