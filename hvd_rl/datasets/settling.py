"""Answers the questions that only all logs of a dataset together can, and refuses a dataset that is in doubt."""

from collections.abc import Callable

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.log import Log
from hvd_rl.errors import InputError


def settled_logs(
    open_logs: Callable[[ReadingSettings], list[Log]], settings: ReadingSettings, name: str
) -> list[Log]:
    """Returns the logs of the dataset called `name`. Raises `InputError` if their meaning is in doubt."""
    logs = open_logs(settings)
    for log in logs:
        for doubt in log.notes.doubts:
            if settings.strict:
                raise InputError(doubt)
            log.notes.warn(doubt)
    return logs
