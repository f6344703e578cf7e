"""The order in time of a column of dates, times or numbers."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.table import Sheets

_CLOCK = re.compile(
    r"(?:^|[\sT_,]+)(?P<hour>\d{1,2})(?=:|[-\s]?[ap]\.?m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r"[-\s]?(?:(?P<half>[ap])\.?m\.?)?\s*(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$",
    re.IGNORECASE,
)
# Each reading is a set of spellings that cannot be mistaken for one another.
_PLAIN = (
    "%Y %m %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
    "%Y %b %d",
    "%Y %m",
    "%b %Y",
)
_READINGS = (("%d %m %Y", "%d %m %y", *_PLAIN), ("%m %d %Y", "%m %d %y", *_PLAIN), ("%y %m %d",))
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_FORMAT_ADVICE = " Set dataset.time_format, such as %d/%m/%Y %H:%M."


def looks_like_time(cell: str) -> bool:
    return any(_microseconds(cell, reading) is not None for reading in _READINGS)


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
        readers: list[Callable[[str], int | None]] = [partial(_formatted, time_format=time_format)]
    else:
        # Whole numbers are kept whole, since float64 cannot tell nanoseconds apart.
        for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with suppress(pa.ArrowInvalid):
                return pa.array(cells).cast(kind).cast(pa.int64()).to_numpy()[rows]
        if not clock and np.isfinite(values := numbers(sheets, name).values).all():
            return values
        readers = [partial(_microseconds, formats=reading) for reading in _READINGS]
    readings, furthest = [], 0
    for reader in readers:
        times: list[int] = []
        while len(times) < len(cells) and (time := reader(cells[len(times)])) is not None:
            times.append(time)
        furthest = max(furthest, len(times))
        if len(times) == len(cells):
            readings.append(np.unique(times, return_inverse=True)[1])
        if readings and reader is readers[min(1, len(readers) - 1)]:
            break  # a year of two digits comes first only if nothing else fits
    if not readings:
        problem = (
            f", which does not fit {time_format}."
            if time_format
            else f", not a time like the others.{_FORMAT_ADVICE}"
        )
        raise sheets.error((rows == furthest).argmax(), name, problem)
    if (differs := readings[0] != readings[-1]).any():
        problem = (
            f", which may give the day or the month first; the rows' order depends on it.{_FORMAT_ADVICE}"
        )
        raise sheets.error(differs[rows].argmax(), name, problem)
    return readings[0][rows]


def _formatted(cell: str, time_format: str) -> int | None:
    try:
        time = datetime.strptime(cell, time_format)
    except (ValueError, re.error):
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def _microseconds(cell: str, formats: tuple[str, ...]) -> int | None:
    if not (clock := _CLOCK.search(cell)):
        return _day(cell, formats)
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "pP")
    minutes = hour * 60 + int(clock["minute"] or 0)
    if clock["sign"]:
        minutes -= int(clock["sign"] + "1") * (int(clock["hours"]) * 60 + int(clock["minutes"] or 0))
    day = _day(cell[: clock.start()], formats) if clock.start() else 0
    seconds = minutes * 60 + float((clock["second"] or "0").replace(",", "."))
    return None if day is None else day + round(seconds * 1e6)


@lru_cache(4096)
def _day(text: str, formats: tuple[str, ...]) -> int | None:
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text.lower())
    words = " ".join(re.sub(r"[-/.,]", " ", text).split())
    return next((day for form in formats if (day := _formatted(words, form)) is not None), None)
