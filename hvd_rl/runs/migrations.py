"""Opens what earlier releases stored. No other file knows of format 1."""

import os
from pathlib import Path

from hvd_rl.datasets.dataset import Dataset

_SAMPLES = 32
_SAMPLE_BYTES = 16 << 10


def has_fingerprint(dataset: Dataset, stored: str | None) -> bool:
    """Returns whether a run that holds the fingerprint `stored` was trained on this data."""
    if stored == dataset.fingerprint:
        return True
    return dataset.fingerprint_with is not None and stored == dataset.fingerprint_with(_samples_of)


def _samples_of(file: Path) -> bytes:
    """Returns all that release 311be2c read of a large file."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        places = ((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES))
        return b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, place) for place in places)
