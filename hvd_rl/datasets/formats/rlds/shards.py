"""Finds a TFDS folder's shards, and checks them against what `dataset_info.json` lists."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.records import ArrayRecordShard, Shard, TFRecordShard
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.split_names import is_held_out, is_training_split

SHARD_NAME = re.compile(
    r"[^.].*?-(?P<split>[^.]+)\.(?P<container>tfrecord|array_record|riegeli)-(?P<number>\d+)(-of-\d+)?"
)


def open_shards(
    folder: Path, info: dict[str, Any], chosen: list[Path], settings: ReadingSettings, notes: Notes
) -> list[Shard]:
    """Opens the `chosen` shards, or else all that the folder should have, by split and number.

    `info` is the content of `dataset_info.json`.
    """
    listed_lengths = {
        split["name"]: [int(length) for length in split.get("shardLengths", [])]
        for split in info.get("splits", [])
    }
    files_by_split = _files_by_split(chosen or sorted(folder.iterdir()), info, list(listed_lengths))
    known_splits = set(files_by_split) if chosen else {*files_by_split, *listed_lengths}
    splits = _matching_splits(sorted(known_splits, key=natural_key), settings.splits)
    if settings.strict and not settings.splits:
        splits = _splits_for_training(splits, were_named=bool(chosen))
    shards = []
    for split in splits:
        lengths = listed_lengths.get(split, [])
        files = files_by_split.get(split, {})
        missing = [number for number in range(len(lengths)) if number not in files]
        if missing and not chosen:
            raise Unreadable(
                f"split {split} lacks {len(missing)} of its {len(lengths)} shards ({listing(missing)}). "
                "To read a part of the dataset, set dataset.splits, or give a glob of the shards."
            )
        for number, file in sorted(files.items()):
            listed_length = lengths[number] if number < len(lengths) else None
            with reading(file):
                shards.append(_open_shard(file, listed_length, notes))
    return shards


def _files_by_split(
    files: list[Path], info: dict[str, Any], listed_splits: list[str]
) -> dict[str, dict[int, Path]]:
    """Returns the shards among the files, by split and then by number."""
    matches = {}
    for file in files:
        if match := SHARD_NAME.fullmatch(file.name):
            matches[file] = match
    container = _container({match["container"] for match in matches.values()}, info)
    files_by_split: dict[str, dict[int, Path]] = {}
    for file, match in matches.items():
        if match["container"] != container:
            continue
        # Both the dataset's name and the split's may hold hyphens.
        stem = file.name[: match.end("split")]
        fitting_splits = [split for split in listed_splits if stem.endswith(f"-{split}")]
        split = max(fitting_splits, key=len, default=match["split"])
        first = files_by_split.setdefault(split, {}).setdefault(int(match["number"]), file)
        if first != file:
            raise Unreadable(f"{first.name} and {file.name} claim to be the same shard. Remove one.")
    return files_by_split


def _container(present: set[str], info: dict[str, Any]) -> str | None:
    """Returns the container to read. Converting a dataset in place leaves the same episodes in two."""
    preferences = (info.get("fileFormat"), "tfrecord", "array_record")
    container = next((container for container in preferences if container in present), None)
    if present and container in (None, "riegeli"):
        raise Unreadable("its shards are Riegeli files, which cannot be read. Write them as TFRecord.")
    return container


def _matching_splits(splits: list[str], patterns: list[str] | None) -> list[str]:
    if not patterns:
        return splits
    for pattern in patterns:
        if not any(fnmatchcase(split, pattern) for split in splits):
            raise Unreadable(f"has no split {pattern} (dataset.splits). Its splits are: {listing(splits)}.")
    return [split for split in splits if any(fnmatchcase(split, pattern) for pattern in patterns)]


def _splits_for_training(splits: list[str], *, were_named: bool) -> list[str]:
    """Returns the splits without those that are held out. Refuses any whose names do not say which to read."""
    kept = [split for split in splits if not is_held_out(split)] or splits
    for_training = [split for split in kept if is_training_split(split)]
    several_held_out = len(kept) > 1 and is_held_out(kept[0])
    if 0 < len(for_training) < len(kept) or several_held_out or (were_named and kept != splits):
        example = (for_training or kept)[0]
        raise Unreadable(
            f"has the splits {listing(splits)}. Choose those to read, as with dataset.splits={example}."
        )
    return kept


def _open_shard(file: Path, listed_length: int | None, notes: Notes) -> Shard:
    shard = ArrayRecordShard(file) if ".array_record-" in file.name else TFRecordShard(file)
    was_finished = "-of-" in file.name  # a shard that is still being written lacks the total
    if listed_length is not None and (len(shard) < listed_length or (shard.cut_short and was_finished)):
        raise Unreadable(
            f"is cut short: it holds {len(shard)} whole episodes, and {listed_length} are listed."
        )
    if len(shard) > (listed_length or 0) or shard.cut_short:
        notes.warn(
            f"{file}: holds more than dataset_info.json lists, as after a crash of the logger. "
            f"Its {len(shard)} whole episodes are read."
        )
    return shard
