"""Reads Minari datasets in HDF5, Arrow and Parquet. The env that they name is never imported."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import plain, read_table, to_arrays
from hvd_rl.datasets.codecs.hdf5 import attributes, child, open_root, values
from hvd_rl.datasets.codecs.images import decode_frames
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.episodes.steps import spans_of
from hvd_rl.datasets.guards import Unreadable, listing, read_json, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.stated_spaces import stated_composite_action, stated_observation
from hvd_rl.datasets.values import MASK_KEY, flags
from hvd_rl.envs.masks import is_by_part, joined_part_masks
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

_METADATA_KEYS = ("observation_space", "action_space", "total_episodes")
_OUTCOME_KEYS = ("rewards", "terminations", "truncations")
_JPEG_START = b"\xff\xd8"


class _StoredEpisode(NamedTuple):
    """An episode's arrays as the file has them."""

    observations: list[Any]  # for each field, an array or a list of encoded frames
    masks: Any  # an array, a dict of them or None
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


class _EpisodeLoader(NamedTuple):
    place: str
    number: int
    load: Callable[[ObservationSpec, ActionSpec], _StoredEpisode]  # reads only that spec's observations


def open_minari(source: Source, settings: ReadingSettings) -> Log:
    """Opens a dataset's `data` folder. In Arrow and Parquet, each episode has a numbered folder in it."""
    folder = source.place
    if (folder / "main_data.hdf5").exists():
        return open_minari_hdf5(folder / "main_data.hdf5")
    metadata = read_json(folder / "metadata.json")
    if source.files:
        episode_folders = [file.parent for file in source.files]
    else:
        episode_folders = [path for path in folder.iterdir() if path.name.isdecimal()]
    files_by_episode = {
        int(path.name): sorted(path.glob("part-*"), key=natural_key) for path in episode_folders
    }

    files = [folder / "metadata.json"]
    loaders = []
    for number, episode_files in sorted(files_by_episode.items()):
        if episode_files:
            files += episode_files
            loaders.append(
                _EpisodeLoader(str(episode_files[0]), number, partial(_load_tables, episode_files))
            )
    if not source.files:
        _require_all_episodes(metadata, [loader.number for loader in loaders])
    return _log(files, metadata, loaders)


def open_minari_hdf5(file: Path) -> Log:
    """Opens a dataset's HDF5 file, in which each episode is a group."""
    with reading(file):
        root = open_root(file)
        metadata_file = file.with_name("metadata.json")
        if metadata_file.exists():
            metadata = read_json(metadata_file)
            files = [file, metadata_file]
        else:  # as before Minari 0.5
            metadata = attributes(file, _METADATA_KEYS)
            files = [file]
        numbers = sorted(
            int(key.removeprefix("episode_")) for key in root if re.fullmatch(r"episode_\d+", key)
        )
        _require_all_episodes(metadata, numbers)
        loaders = [
            _EpisodeLoader(f"{file}: episode_{number}", number, partial(_load_group, root, number))
            for number in numbers
        ]
        return _log(files, metadata, loaders)


def _log(files: list[Path], metadata: Mapping[str, Any], loaders: Sequence[_EpisodeLoader]) -> Log:
    for key in ("observation_space", "action_space"):
        if key not in metadata:
            raise Unreadable(f"its metadata has no {key}. Is Minari's metadata.json beside the data?")
    notes = Notes()
    action = stated_composite_action(json.loads(metadata["action_space"]))
    spec = stated_observation(json.loads(metadata["observation_space"]), notes)
    first_and_last = [*loaders[:1], *loaders[1:][-1:]]
    masked = not action.continuous and any(_has_masks(loader, action) for loader in first_and_last)
    parts = [
        LogPart(loader.place, partial(_read_episode, loader, spec, action, masked)) for loader in loaders
    ]
    return Log("Minari", files, spec, action, parts, notes, mask_width=action.count if masked else 0)


def _has_masks(loader: _EpisodeLoader, action: ActionSpec) -> bool:
    with reading(loader.place):
        return loader.load(ObservationSpec(()), action).masks is not None


def _require_all_episodes(metadata: Mapping[str, Any], numbers: list[int]) -> None:
    stated = int(metadata.get("total_episodes", 0))
    if len(numbers) < stated:
        missing = sorted(set(range(min(stated, len(numbers) + 3))) - set(numbers))
        raise Unreadable(
            f"holds {len(numbers)} of its {stated} episodes. Among the missing: {listing(missing, 3)}."
        )


def _load_group(root: h5py.File, number: int, spec: ObservationSpec, action: ActionSpec) -> _StoredEpisode:
    episode = child(root, f"episode_{number}")

    def read(name: str, *path: str | int) -> Any:
        *group_names, array_name = [name, *(f"_index_{key}" if isinstance(key, int) else key for key in path)]
        return values(reduce(child, group_names, episode), array_name)

    def read_nested(group: h5py.Group, name: str) -> Any:
        node = child(group, name)
        if not isinstance(node, h5py.Group):
            return values(group, name)
        return {key: read_nested(node, key) for key in node}

    observations = [read("observations", *field.path) for field in spec.fields]
    infos = child(episode, "infos") if "infos" in episode else None
    masks = read_nested(infos, MASK_KEY) if isinstance(infos, h5py.Group) and MASK_KEY in infos else None
    return _StoredEpisode(observations, masks, _actions(read, action), *map(read, _OUTCOME_KEYS))


def _actions(read: Callable[..., Any], action: ActionSpec) -> np.ndarray:
    if not action.parts:
        return read("actions")
    return action.join([read("actions", *part.path) for part in action.parts])


def _load_tables(files: list[Path], spec: ObservationSpec, action: ActionSpec) -> _StoredEpisode:
    table = pa.concat_tables(
        [read_table(file, ["observations", "infos", "actions", *_OUTCOME_KEYS]) for file in files]
    )

    def column(name: str, *path: str | int) -> Any:
        array = table[name]
        field = table.field(name)
        for key in map(str, path):
            array = plain(array).field(key)
            field = field.type.field(key)
        return to_arrays(array, field)

    infos_type = table.field("infos").type if "infos" in table.column_names else None
    masks = column("infos", MASK_KEY) if MASK_KEY in getattr(infos_type, "names", ()) else None
    observations = [column("observations", *field.path) for field in spec.fields]
    # Every column is as long as the observations, so the last entry of the others is filler.
    outcomes = [column(key)[:-1] for key in _OUTCOME_KEYS]
    return _StoredEpisode(observations, masks, _actions(column, action)[:-1], *outcomes)


def _read_episode(
    loader: _EpisodeLoader, spec: ObservationSpec, action: ActionSpec, masked: bool, notes: Notes
) -> Iterator[Episode]:
    """Yields the episode, unless it has no steps."""
    stored = loader.load(spec, action)
    steps = len(stored.actions)
    if not steps == len(stored.terminations) == len(stored.truncations):
        raise Unreadable(f"has {steps} actions, but not as many terminations and truncations.")
    spans = spans_of(flags(stored.terminations, "terminations"), flags(stored.truncations, "truncations"))
    if len(spans) > 1:
        raise Unreadable(f"step {spans.stops[0] - 1} of {steps} is flagged as the episode's end.")
    observations = tuple(map(_decoded, stored.observations, spec.fields))
    masks = None
    if masked:  # Masks that are absent or malformed are refused when the episode is checked, unless ignored.
        masks = np.zeros(0)
        if is_by_part(stored.masks, action):
            with contextlib.suppress(ValueError):
                masks = joined_part_masks(stored.masks, action, (steps + 1,))
        elif stored.masks is not None:
            masks = np.asarray(stored.masks)
    for span in spans:
        yield Episode(
            loader.number,
            observations,
            stored.actions,
            stored.rewards,
            span.terminated,
            span.truncated,
            masks,
        )


def _decoded(stored: Any, field: Field) -> np.ndarray:
    """Returns one field's observations, which may be stored in their shape, flat, or as JPEG images.

    The metadata's `jpeg_encoding` is missing or wrong in many files, so the data decides.
    """
    if isinstance(stored, np.ndarray) and stored.dtype != object:
        if stored.shape[1:] in (field.shape, (math.prod(field.shape),)):
            return stored.reshape(len(stored), *field.shape)
        if stored.ndim != 2 or stored[0, :2].tobytes() != _JPEG_START:
            return stored  # for the check of its shape to refuse
    return decode_frames([bytes(frame) for frame in stored], field.shape, field.dtype, field.name)
