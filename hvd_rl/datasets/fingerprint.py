"""A digest of a dataset's contents that every host agrees on."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import reading

# Every rank computes the digest on opening, so beyond this much the larger files are only sampled.
_WHOLE_BYTES = 512 << 20
_SAMPLES = 32
_SAMPLE_BYTES = 16 << 10


def fingerprint_of(files: Sequence[Path], settings: ReadingSettings, encoding: object) -> tuple[str, str]:
    """The digest, and a stamp of the sampled files' dates that catches edits between the samples."""
    options = settings.model_dump(include=set(ReadingSettings.model_fields), exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([options, repr(encoding)], sort_keys=True).encode())
    sizes = [file.stat().st_size for file in files]
    whole_limit = _largest_whole_file(sizes)
    dates = []
    for file, size in zip(files, sizes, strict=True):
        digest.update(size.to_bytes(8, "little"))
        with reading(file), file.open("rb") as stream:
            if size <= whole_limit:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
                continue
            dates.append(file.stat().st_mtime_ns)
            for sample in range(_SAMPLES):
                stream.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest(), hashlib.sha256(repr(dates).encode()).hexdigest()[:16] if dates else ""


def _largest_whole_file(sizes: list[int]) -> int:
    limit, total = _SAMPLES * _SAMPLE_BYTES, 0
    for size in sorted(sizes):
        total += size
        if total > _WHOLE_BYTES:
            return max(_SAMPLES * _SAMPLE_BYTES, min(limit, size - 1))
        limit = max(limit, size)
    return limit
