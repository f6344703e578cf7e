"""Reads a run's `metrics.jsonl`, which a job may still be writing."""

import contextlib
import json
import os
from pathlib import Path

_LARGEST = 1e150  # a variance squares it, and has to stay finite


def read_metrics(run: Path, last_bytes: int | None = None) -> list[dict[str, float]]:
    """Returns the usable numbers of each line, from the whole file or from its `last_bytes`.

    A torn or damaged line is skipped, and a missing file has no lines.
    """
    lines = []
    with contextlib.suppress(OSError), (run / "metrics.jsonl").open("rb") as file:
        if last_bytes:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - last_bytes))
        for text in file:
            with contextlib.suppress(ValueError, RecursionError):
                lines.append(numbers_of(json.loads(text)))
    return [line for line in lines if line]


def numbers_of(data: object) -> dict[str, float]:
    """Returns the entries of a JSON object that are usable numbers. Anything but an object has none."""
    if not isinstance(data, dict):
        return {}
    return {name: float(value) for name, value in data.items() if is_usable_number(value)}


def is_usable_number(value: object) -> bool:
    """Returns whether a JSON value is a number that statistics can be taken of. NaN and booleans are not."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST
