"""A dataset's fingerprint: a digest of its files, spaces and reading options, which is the same on every host.

Runs store it to notice changed data, so the bytes that go into it must stay as they are.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from hvd_rl.atomic import write_whole
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import reading
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

# The smallest files, up to this much in all, are read each time. A larger file's digest is cached.
_SHA256_BYTES = 512 << 20
_ALWAYS_SMALL_BYTES = 512 << 10
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems, where a second edit may not change a file's times
_DIGEST_BYTES = 16

# Spelled out, because a spec's own `repr` would change every fingerprint when the spec gains an attribute.
_FIELD_ATTRIBUTES = ("path", "shape", "dtype", "counts", "starts", "high")
_FEATURE_ATTRIBUTES = ("name", "categories")
_ACTION_ATTRIBUTES = ("count", "start", "labels", "shape", "counts", "starts", "low", "high")


def whole_digest(file: Path) -> bytes:
    """Returns a digest of all of a file's bytes, from a cache if its path, inode, size and times have not changed."""
    cache_file = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(file.resolve()))
    is_settled = file.stat().st_ctime < time.time() - _CLOCK_TICK_SECONDS
    stamp = _stamp(file)
    with contextlib.suppress(OSError):
        entry = cache_file.read_bytes()
        cached_digest = entry[:_DIGEST_BYTES]
        if entry == _cache_entry(cached_digest, stamp):
            return cached_digest

    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_128).digest()
    if is_settled and _stamp(file) == stamp:
        with contextlib.suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(cache_file, _cache_entry(digest, stamp))
    return digest


def _stamp(file: Path) -> bytes:
    """Returns what the file system changes whenever the file is edited or replaced."""
    status = file.stat()
    return repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()


def _cache_entry(digest: bytes, stamp: bytes) -> bytes:
    """Returns the digest with a checksum, which fails if the file has changed or the entry is damaged."""
    return digest + xxhash.xxh3_64_digest(digest + stamp)


def fingerprint_of(
    files: Sequence[Path],
    settings: ReadingSettings,
    spec: ObservationSpec,
    action: ActionSpec | None,
    large_file: Callable[[Path], bytes] = whole_digest,
) -> str:
    """Returns a dataset's fingerprint. Small files go into it by their SHA-256, and the others by `large_file`."""
    options = settings.model_dump(
        include=set(ReadingSettings.model_fields) - {"strict"}, exclude_defaults=True
    )
    fingerprint = hashlib.sha256(json.dumps([options, _spaces_text(spec, action)], sort_keys=True).encode())
    sizes = [file.stat().st_size for file in files]
    max_small_size = _max_small_size(sizes)
    for file, size in zip(files, sizes, strict=True):
        with reading(file), file.open("rb") as stream:
            is_small = size <= max_small_size
            file_digest = hashlib.file_digest(stream, "sha256").digest() if is_small else large_file(file)
        fingerprint.update(size.to_bytes(8, "little"))
        fingerprint.update(file_digest)
    return fingerprint.hexdigest()


def _max_small_size(sizes: list[int]) -> int:
    """Returns the size up to which a file counts as small. Files of equal size are all small or all large."""
    max_size = _ALWAYS_SMALL_BYTES
    total = 0
    for size in sorted(sizes):
        total += size
        if total > _SHA256_BYTES:
            return max(_ALWAYS_SMALL_BYTES, min(max_size, size - 1))
        max_size = max(max_size, size)
    return max_size


def _spaces_text(spec: ObservationSpec, action: ActionSpec | None) -> str:
    fields = _tuple_text([_spec_text(field, _FIELD_ATTRIBUTES) for field in spec.fields])
    features = _tuple_text([_spec_text(feature, _FEATURE_ATTRIBUTES) for feature in spec.features])
    action_text = "None" if action is None else _spec_text(action, _ACTION_ATTRIBUTES)
    for part in action.parts if action else ():
        action_text += f", {part.path}: {_spec_text(part.spec, (*_ACTION_ATTRIBUTES, 'numbers'))}"
    return f"(ObservationSpec(fields={fields}, features={features}), {action_text})"


def _spec_text(spec: object, attributes: Sequence[str]) -> str:
    """Returns what `repr` would for a dataclass with only these attributes."""
    arguments = ", ".join(f"{name}={getattr(spec, name)!r}" for name in attributes)
    return f"{type(spec).__name__}({arguments})"


def _tuple_text(items: list[str]) -> str:
    """Joins texts as Python writes a tuple."""
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"
