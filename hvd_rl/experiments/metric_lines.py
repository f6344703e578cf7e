"""Reads a run's `metrics.jsonl`, which may be being written."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

_LARGEST = 1e150  # a variance squares it


def read_metrics(run: Path, last_bytes: int | None = None) -> list[dict[str, float]]:
    """The whole lines, with only their finite numbers."""
    lines = []
    with contextlib.suppress(OSError), (run / "metrics.jsonl").open("rb") as file:
        if last_bytes:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
        for text in file:
            with contextlib.suppress(ValueError, RecursionError):
                lines.append(numbers_of(json.loads(text)))
    return [line for line in lines if line]


def numbers_of(data: Any) -> dict[str, float]:
    items = data.items() if isinstance(data, dict) else ()
    return {k: float(v) for k, v in items if type(v) in (int, float) and abs(v) < _LARGEST}
