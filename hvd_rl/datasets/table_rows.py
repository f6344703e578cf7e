"""What a table's rows hold beyond their transitions: their dates, and their cells as they were written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.table import Sheets

# Episodes that began within this many of their usual spans before the log's end count as equally late.
_SPANS_ALIKE = 2
_GOLDEN_STEP = (5**0.5 - 1) / 2


class Cells(NamedTuple):
    sheets: Sheets
    roles: Roles


@dataclass(frozen=True)
class TableRows:
    """The arrays have an element for each of the table's rows, which `EpisodeBlock.table_rows` point to."""

    dates: np.ndarray | None  # seconds since 1970
    lateness: np.ndarray | None  # see `lateness_of`
    why_undated: str  # set if a column of times could not be read
    read_cells: Callable[[], Cells] = field(repr=False)  # parses the files again


def lateness_of(first_dates: np.ndarray, last_dates: np.ndarray) -> np.ndarray:
    """Returns each episode's place in [0, 1) by when it began. Equally late ones are spread evenly.

    The very latest episodes are young, so they alone could not show how an episode goes on. Therefore all that
    began in the last two spans of an episode count as equally late. Choosing by the last date instead would favour
    those that lasted.
    """
    usual_span = np.quantile(last_dates - first_dates, 0.9)
    dates = np.minimum(first_dates, last_dates.max() - _SPANS_ALIKE * usual_span)
    order = np.lexsort((np.arange(len(dates)) * _GOLDEN_STEP % 1, dates))
    return ((np.argsort(order) + 0.5) / len(dates)).astype(np.float32)
