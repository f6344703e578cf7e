"""Minari datasets in HDF5, Arrow and Parquet. The env that they name is never imported."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import plain, read_table, to_arrays
from hvd_rl.datasets.codecs.hdf5 import attributes, child, open_root, values
from hvd_rl.datasets.codecs.images import decode_frames
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import Unreadable, listing, read_json, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.stated_spaces import stated_action, stated_observation
from hvd_rl.datasets.steps import spans_of
from hvd_rl.datasets.values import MASK_KEY, flags
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import Field, ObservationSpec

_METADATA_KEYS = ("observation_space", "action_space", "total_episodes")
_STEP_KEYS = ("actions", "rewards", "terminations", "truncations")
# An episode's observations as stored, one entry per field, its arrays for `_STEP_KEYS`, and its masks or None.
_Stored = tuple[list[Any], list[Any], Any]
_Load = Callable[[ObservationSpec], _Stored]


def open_minari(source: Source, settings: ReadingSettings) -> Log:
    folder, chosen = source.place, source.files
    if (folder / "main_data.hdf5").exists():
        return open_minari_hdf5(folder / "main_data.hdf5")
    metadata = read_json(folder / "metadata.json")
    homes = {file.parent for file in chosen} or [home for home in folder.iterdir() if home.name.isdecimal()]
    episodes = {int(home.name): sorted(home.glob("part-*"), key=natural_key) for home in homes}
    if not chosen:
        _require_all(metadata, [number for number, files in episodes.items() if files])
    loaders = [(str(own[0]), n, partial(_from_tables, own)) for n, own in sorted(episodes.items()) if own]
    files = [folder / "metadata.json", *(file for number in sorted(episodes) for file in episodes[number])]
    return _log(files, metadata, loaders)


def open_minari_hdf5(file: Path) -> Log:
    with reading(file):
        root = open_root(file)
        beside = file.with_name("metadata.json")
        # Before 0.5 there was no file for the metadata.
        metadata = read_json(beside) if beside.exists() else attributes(file, _METADATA_KEYS)
        numbers = sorted(int(match[1]) for key in root if (match := re.fullmatch(r"episode_(\d+)", key)))
        _require_all(metadata, numbers)
        loaders = [(f"{file}: episode_{n}", n, partial(_from_group, root, n)) for n in numbers]
        return _log([file, beside] if beside.exists() else [file], metadata, loaders)


def _log(files: list[Path], metadata: Mapping[str, Any], loaders: Sequence[tuple[str, int, _Load]]) -> Log:
    """`loaders` has each episode's place, its number and the function that loads it."""
    for key in ("observation_space", "action_space"):
        if key not in metadata:
            raise Unreadable(f"its metadata has no {key}. Is Minari's metadata.json beside the data?")
    action, notes = stated_action(json.loads(metadata["action_space"])), Notes()
    spec, masked = stated_observation(json.loads(metadata["observation_space"]), notes), False
    for place, _, load in loaders[:1] if action.discrete else ():
        with reading(place):
            _, (actions, *_), masks = load(ObservationSpec(()))
        masked = np.shape(masks) == (len(actions) + 1, action.count)
        if masks is not None and not masked:
            notes.warn(
                f"{place}: infos/{MASK_KEY} lacks a row of {action.count} values for each observation, "
                "so it is not obeyed."
            )
    parts = [LogPart(place, partial(_read, number, spec, masked, load)) for place, number, load in loaders]
    return Log("Minari", files, spec, action, parts, notes, mask_width=action.count * masked)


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
    infos = child(episode, "infos") if "infos" in episode else ()
    masks = values(infos, MASK_KEY) if isinstance(infos, Mapping) and MASK_KEY in infos else None
    return observations, [values(episode, key) for key in _STEP_KEYS], masks


def _from_tables(files: list[Path], spec: ObservationSpec) -> _Stored:
    table = pa.concat_tables([read_table(file, ["observations", "infos", *_STEP_KEYS]) for file in files])

    def column(*path: str | int) -> Any:
        array, field = table[path[0]], table.field(path[0])
        for key in map(str, path[1:]):
            array, field = plain(array).field(key), field.type.field(key)
        return to_arrays(array, field)

    infos = table.field("infos").type if "infos" in table.column_names else None
    masks = column("infos", MASK_KEY) if MASK_KEY in getattr(infos, "names", ()) else None
    observations = [column("observations", *field.path) for field in spec.fields]
    # Every column is as long as the observations, so the last entry of the others is filler.
    return observations, [column(key)[:-1] for key in _STEP_KEYS], masks


def _read(number: int, spec: ObservationSpec, masked: bool, load: _Load, notes: Notes) -> Iterator[Episode]:
    stored, (actions, rewards, terminations, truncations), masks = load(spec)
    if not len(actions) == len(terminations) == len(truncations):
        raise Unreadable(f"has {len(actions)} actions, but not as many terminations and truncations.")
    spans = spans_of(flags(terminations, "terminations"), flags(truncations, "truncations"))
    if len(spans) > 1:
        raise Unreadable(f"step {spans.stops[0] - 1} of {len(actions)} is flagged as the episode's end.")
    observations = tuple(map(_decoded, stored, spec.fields))
    for span in spans:
        yield Episode(
            number, observations, actions, rewards, span.terminated, span.truncated, masks if masked else None
        )


def _decoded(stored: Any, field: Field) -> np.ndarray:
    """The metadata's `jpeg_encoding` is missing or wrong in many files, so the data decides."""
    if isinstance(stored, np.ndarray) and stored.dtype != object:
        if stored.shape[1:] in (field.shape, (math.prod(field.shape),)):
            return stored.reshape(len(stored), *field.shape)
        if stored.ndim != 2 or stored[0, :2].tobytes() != b"\xff\xd8":
            return stored
    return decode_frames([bytes(frame) for frame in stored], field.shape, field.dtype, field.name)
