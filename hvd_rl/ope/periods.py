"""Dates as a verdict takes and shows them. A date is a number of seconds since 1970."""

import datetime

import numpy as np

from hvd_rl.errors import InputError

_MAX_PERIODS = 8
_DAY = 86_400


def parse_since(given: str | datetime.date) -> float:
    text = given.isoformat() if isinstance(given, datetime.date) else str(given)
    is_month = len(text) == len("2025-07")
    try:
        time = datetime.datetime.fromisoformat(f"{text}-01" if is_month else text)
    except ValueError:
        raise InputError(f"--since {text}: is no date of the form 2025-07-31.") from None
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()


def date_text(seconds: float) -> str:
    return str(
        np.datetime64(int(seconds), "s").astype("datetime64[m]" if seconds % _DAY else "datetime64[D]")
    )


def period_names(dates: np.ndarray) -> np.ndarray:
    """Returns each date's day, week, month, quarter or year, whichever is the first to make only a few periods.

    The names sort as the periods do.
    """
    days, day_of_date = np.unique((dates // _DAY).astype("datetime64[D]"), return_inverse=True)
    mondays = np.busday_offset(days, 0, roll="backward", weekmask="Mon")
    months = days.astype("datetime64[M]")
    years = days.astype("datetime64[Y]").astype(str)
    quarters = np.strings.add(years, np.strings.add(" Q", (months.astype(int) % 12 // 3 + 1).astype(str)))
    for names in (
        days.astype(str),
        np.strings.add("week of ", mondays.astype(str)),
        months.astype(str),
        quarters,
    ):
        if len(np.unique(names)) <= _MAX_PERIODS:
            return names[day_of_date]
    return years[day_of_date]
