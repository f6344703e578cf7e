"""A digest of all of a dataset's contents, which every host agrees on."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from hvd_rl.atomic import write_whole
from hvd_rl.cluster.host import cache_folder
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import reading
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

# The smallest files, up to this much in all, are read each time. A larger one's digest is remembered.
_SHA256_BYTES = 512 << 20
_ALWAYS_SMALL_BYTES = 512 << 10
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems, where a second edit may not change a file's times


def whole_digest(file: Path) -> bytes:
    """The file is read again unless its place, size and times are those of the last reading."""
    memo = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(file.resolve()))
    settled, stamp = file.stat().st_ctime < time.time() - _CLOCK_TICK_SECONDS, _stamp(file)
    with contextlib.suppress(OSError):
        if (digest := (stored := memo.read_bytes())[:16]) and stored[16:] == xxhash.xxh3_64_digest(
            digest + stamp
        ):
            return digest
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128).digest()
    if settled and _stamp(file) == stamp:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_whole(memo, digest + xxhash.xxh3_64_digest(digest + stamp))
    return digest


def _stamp(file: Path) -> bytes:
    facts = file.stat()
    return repr((facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode()


def fingerprint_of(
    files: Sequence[Path],
    settings: ReadingSettings,
    spec: ObservationSpec,
    action: ActionSpec | None,
    large_file: Callable[[Path], bytes] = whole_digest,
) -> str:
    options = settings.model_dump(include=set(ReadingSettings.model_fields), exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([options, _spaces_text(spec, action)], sort_keys=True).encode())
    sizes = [file.stat().st_size for file in files]
    limit = _largest_small_file(sizes)
    for file, size in zip(files, sizes, strict=True):
        digest.update(size.to_bytes(8, "little"))
        with reading(file), file.open("rb") as stream:
            digest.update(
                hashlib.file_digest(stream, "sha256").digest() if size <= limit else large_file(file)
            )
    return digest.hexdigest()


def _spaces_text(spec: ObservationSpec, action: ActionSpec | None) -> str:
    """Spelled out, because a spec's own `repr` would change every fingerprint when it gains an attribute."""

    def text(value: object, attributes: str) -> str:
        pairs = (f"{name}={getattr(value, name)!r}" for name in attributes.split())
        return f"{type(value).__name__}({', '.join(pairs)})"

    def listed(values: Sequence[object], attributes: str) -> str:
        return f"({', '.join(text(value, attributes) for value in values)}{',' * (len(values) == 1)})"

    fields, features = (
        listed(spec.fields, "path shape dtype counts starts high"),
        listed(spec.features, "name categories"),
    )
    actions = action and text(action, "count start labels shape counts starts low high")
    return f"(ObservationSpec(fields={fields}, features={features}), {actions})"


def _largest_small_file(sizes: list[int]) -> int:
    limit, total = _ALWAYS_SMALL_BYTES, 0
    for size in sorted(sizes):
        total += size
        if total > _SHA256_BYTES:
            return max(_ALWAYS_SMALL_BYTES, min(limit, size - 1))
        limit = max(limit, size)
    return limit
