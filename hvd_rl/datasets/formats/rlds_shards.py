"""Finds a TFDS folder's shards, and holds them against what `dataset_info.json` lists."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hvd_rl.datasets.codecs.records import ArrayRecordShard, Shard, TFRecordShard
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes

SHARD_NAME = re.compile(
    r"[^.].*?-(?P<split>[^.]+)\.(?P<kind>tfrecord|array_record|riegeli)-(?P<n>\d+)(-of-\d+)?"
)
_HELD_OUT = {"test", "validation", "valid", "val", "eval"}


def open_shards(
    folder: Path, info: dict[str, Any], chosen: list[Path], patterns: list[str] | None, notes: Notes
) -> list[Shard]:
    """The `chosen` shards, or else all that the folder should have, by split and number."""
    listed = {
        split["name"]: [int(length) for length in split.get("shardLengths", [])]
        for split in info.get("splits", [])
    }
    found = _by_split(chosen or sorted(folder.iterdir()), info, list(listed))
    splits = _choose(sorted({*found, *([] if chosen else listed)}, key=natural_key), patterns)
    if not patterns and len(splits) > 1 and _HELD_OUT.intersection(splits):
        notes.warn(f"{folder}: all splits are read ({listing(splits)}). Choose with dataset.splits.")
    shards = []
    for split in splits:
        lengths, files = listed.get(split, []), found.get(split, {})
        missing = [number for number in range(len(lengths)) if number not in files]
        if missing and not chosen:
            raise Unreadable(
                f"split {split} lacks {len(missing)} of its {len(lengths)} shards ({listing(missing)}). "
                "To read a part of the dataset, set dataset.splits, or give a glob of the shards."
            )
        for number, file in sorted(files.items()):
            with reading(file):
                shards.append(_open(file, lengths[number] if number < len(lengths) else None, notes))
    return shards


def _by_split(files: list[Path], info: dict[str, Any], listed: list[str]) -> dict[str, dict[int, Path]]:
    matches = [(file, match) for file in files if (match := SHARD_NAME.fullmatch(file.name))]
    kinds = {match["kind"] for _, match in matches}
    # TFDS can convert a dataset in place, which leaves the same episodes in both containers.
    kind = next(
        (kind for kind in (info.get("fileFormat"), "tfrecord", "array_record") if kind in kinds), None
    )
    if kinds and kind in (None, "riegeli"):
        raise Unreadable("its shards are Riegeli files, which cannot be read. Write them as TFRecord.")
    found: dict[str, dict[int, Path]] = {}
    for file, match in matches:
        if match["kind"] == kind:
            # Both the dataset's name and the split's may hold hyphens.
            stem = file.name[: match.end("split")]
            split = max(
                (name for name in listed if stem.endswith(f"-{name}")), key=len, default=match["split"]
            )
            other = found.setdefault(split, {}).setdefault(int(match["n"]), file)
            if other != file:
                raise Unreadable(f"{other.name} and {file.name} claim to be the same shard. Remove one.")
    return found


def _choose(splits: list[str], patterns: list[str] | None) -> list[str]:
    for pattern in patterns or []:
        if not any(fnmatchcase(split, pattern) for split in splits):
            raise Unreadable(f"has no split {pattern} (dataset.splits). Its splits are: {listing(splits)}.")
    return [split for split in splits if any(fnmatchcase(split, pattern) for pattern in patterns or ["*"])]


def _open(file: Path, listed: int | None, notes: Notes) -> Shard:
    shard = ArrayRecordShard(file) if ".array_record-" in file.name else TFRecordShard(file)
    if listed is not None and (len(shard) < listed or (shard.cut_short and "-of-" in file.name)):
        raise Unreadable(f"is cut short: it holds {len(shard)} whole episodes, and {listed} are listed.")
    if len(shard) > (listed or 0) or shard.cut_short:
        notes.warn(
            f"{file}: holds more than dataset_info.json lists, as after a crash of the logger. "
            f"Its {len(shard)} whole episodes are read."
        )
    return shard
