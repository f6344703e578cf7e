"""Minari datasets in HDF5, Arrow and Parquet. The env that they name is never imported."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import read_table, to_arrays
from hvd_rl.datasets.codecs.hdf5 import attributes, child, open_root, values
from hvd_rl.datasets.codecs.images import decode_frames
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import Unreadable, listing, read_json, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.stated_spaces import stated_action, stated_observation
from hvd_rl.datasets.steps import spans_of
from hvd_rl.datasets.values import flags
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

_METADATA_KEYS = ("observation_space", "action_space", "total_episodes")
_STEP_KEYS = ("actions", "rewards", "terminations", "truncations")
# An episode's observations as stored, one entry per field, and its arrays for `_STEP_KEYS`.
_Stored = tuple[list[Any], list[Any]]


def open_minari(source: Source, settings: ReadingSettings) -> Log:
    folder, chosen = source.place, source.files
    if (folder / "main_data.hdf5").exists():
        return open_minari_hdf5(folder / "main_data.hdf5")
    metadata = read_json(folder / "metadata.json")
    spec, action = _spaces(metadata)
    homes = {file.parent for file in chosen} or [home for home in folder.iterdir() if home.name.isdecimal()]
    episodes = {int(home.name): sorted(home.glob("part-*"), key=natural_key) for home in homes}
    if not chosen:
        _require_all(metadata, [number for number, files in episodes.items() if files])
    parts = [
        LogPart(str(files[0]), partial(_read, number, spec, partial(_from_tables, files, spec)))
        for number, files in sorted(episodes.items())
        if files
    ]
    files = [folder / "metadata.json", *(file for number in sorted(episodes) for file in episodes[number])]
    return Log("Minari", files, spec, action, parts)


def open_minari_hdf5(file: Path) -> Log:
    with reading(file):
        root = open_root(file)
        beside = file.with_name("metadata.json")
        # Before 0.5 there was no file for the metadata.
        metadata = read_json(beside) if beside.exists() else attributes(file, _METADATA_KEYS)
        spec, action = _spaces(metadata)
        numbers = sorted(int(match[1]) for key in root if (match := re.fullmatch(r"episode_(\d+)", key)))
        _require_all(metadata, numbers)
    parts = [
        LogPart(f"{file}: episode_{n}", partial(_read, n, spec, partial(_from_group, root, n, spec)))
        for n in numbers
    ]
    return Log("Minari", [file, beside] if beside.exists() else [file], spec, action, parts)


def _spaces(metadata: Mapping[str, Any]) -> tuple[ObservationSpec, ActionSpec]:
    for key in ("observation_space", "action_space"):
        if key not in metadata:
            raise Unreadable(f"its metadata has no {key}. Is Minari's metadata.json beside the data?")
    action = stated_action(json.loads(metadata["action_space"]))
    return stated_observation(json.loads(metadata["observation_space"])), action


def _require_all(metadata: Mapping[str, Any], numbers: list[int]) -> None:
    stated = int(metadata.get("total_episodes", 0))
    if len(numbers) < stated:
        missing = sorted(set(range(min(stated, len(numbers) + 3))) - set(numbers))
        raise Unreadable(
            f"holds {len(numbers)} of its {stated} episodes. Among the missing: {listing(missing, 3)}."
        )


def _from_group(root: Any, number: int, spec: ObservationSpec) -> _Stored:
    episode = child(root, f"episode_{number}")
    paths = [
        [f"_index_{k}" if isinstance(k, int) else k for k in ("observations", *f.path)] for f in spec.fields
    ]
    observations = [values(reduce(child, groups, episode), last) for *groups, last in paths]
    return observations, [values(episode, key) for key in _STEP_KEYS]


def _from_tables(files: list[Path], spec: ObservationSpec) -> _Stored:
    keys = ["observations", *_STEP_KEYS]
    table = pa.concat_tables([read_table(file, keys) for file in files])
    nested, *columns = (to_arrays(table[key], table.field(key)) for key in keys)
    observations = [reduce(getitem, map(str, field.path), nested) for field in spec.fields]
    # Every column is as long as the observations, so the last entry of the others is filler.
    return observations, [column[:-1] for column in columns]


def _read(number: int, spec: ObservationSpec, load: Callable[[], _Stored], notes: Notes) -> Iterator[Episode]:
    stored, (actions, rewards, terminations, truncations) = load()
    if not len(actions) == len(terminations) == len(truncations):
        raise Unreadable(f"has {len(actions)} actions, but not as many terminations and truncations.")
    spans = spans_of(flags(terminations, "terminations"), flags(truncations, "truncations"))
    if len(spans) > 1:
        raise Unreadable(f"step {spans.stops[0] - 1} of {len(actions)} is flagged as the episode's end.")
    observations = tuple(map(_decoded, stored, spec.fields))
    for span in spans:
        yield Episode(number, observations, actions, rewards, span.terminated, span.truncated)


def _decoded(stored: Any, field: Field) -> np.ndarray:
    """The metadata's `jpeg_encoding` is missing or wrong in many files, so the data decides."""
    if isinstance(stored, np.ndarray) and stored.dtype != object:
        if stored.shape[1:] in (field.shape, (math.prod(field.shape),)):
            return stored.reshape(len(stored), *field.shape)
        if stored.ndim != 2 or stored[0, :2].tobytes() != b"\xff\xd8":
            return stored
    return decode_frames([bytes(frame) for frame in stored], field.shape, field.dtype, field.name)
