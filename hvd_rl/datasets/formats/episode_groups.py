"""HDF5 files with a group of arrays for each episode, such as robomimic's `data/demo_0`, seen as flat arrays."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.hdf5 import child, member
from hvd_rl.datasets.formats.written_rows import EPISODE_FLAGS
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.schema.arrays import ArrayFile
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import given_names
from hvd_rl.datasets.schema.usual_names import Container, best_matches
from hvd_rl.datasets.values import nested_leaves

_EPISODE = "episode"  # the key of the array that numbers the groups


def episode_groups(file: Path, root: h5py.File, settings: ReadingSettings) -> ArrayFile | None:
    """Returns the numbered groups at the root, or in one of its groups, end to end. None if there are none."""
    if _action_key(root, settings):
        return None
    for parent in [root, *_subgroups(root).values()]:
        groups = [group for name, group in _subgroups(parent).items() if re.fullmatch(r"\D*\d+", name)]
        if groups and (action_key := _action_key(groups[0], settings)):
            return _joined_file(file, groups, action_key, settings)
    return None


def _subgroups(parent: h5py.Group) -> dict[str, h5py.Group]:
    members = {name: child(parent, name) for name in sorted(parent, key=natural_key)}
    return {name: node for name, node in members.items() if isinstance(node, h5py.Group)}


def _action_key(group: h5py.Group, settings: ReadingSettings) -> str | None:
    named = [name for name in given_names(settings.columns, Role.ACTION) if name in group]
    usual = [match.name for match in best_matches(Role.ACTION, list(group), Container.ARRAYS)]
    return next(iter(named + usual), None)


def _joined_file(
    file: Path, groups: list[h5py.Group], action_key: str, settings: ReadingSettings
) -> ArrayFile:
    flag_keys = _keys_of_single_flags(groups[0], settings)

    @functools.cache
    def load(key: str) -> Any:
        if key == _EPISODE:
            return np.repeat(np.arange(len(groups)), load(action_key).lengths)
        if key in flag_keys:
            is_last_row = np.diff(load(_EPISODE), append=-1) != 0
            return is_last_row * np.array([_single_value(group, key) for group in groups])[load(_EPISODE)]
        joined = _joined(key, [member(group, key) for group in groups])
        for path, leaf in nested_leaves(joined) if key != action_key else ():
            if leaf is not None:
                _require_lengths(
                    "/".join([key, *map(str, path)]), leaf.lengths, load(action_key).lengths, groups
                )
        return joined

    def shape(key: str) -> tuple[int, ...] | None:
        if key not in (_EPISODE, *flag_keys):
            node = child(groups[0], key) if key in groups[0] else None
            if not (isinstance(node, h5py.Dataset) and node.shape and node.dtype.kind in "biuf"):
                return None
        try:
            return tuple(load(key).shape)
        except Unreadable:  # which is raised again if the array proves to have a role
            return None

    if shape(action_key) is None:
        raise Unreadable(f"`{action_key}` is not an array with rows of one shape in every episode's group.")
    keys = list(dict.fromkeys([*(key for group in groups for key in group), *flag_keys, _EPISODE]))
    return ArrayFile(file, keys, load, shape)


def _keys_of_single_flags(group: h5py.Group, settings: ReadingSettings) -> list[str]:
    """Returns the group's attributes and scalars that say how its episode ended."""
    scalars = [key for key in group if getattr(child(group, key), "shape", None) == ()]
    keys = scalars + [key for key in group.attrs if key not in group]
    named = [name for role in EPISODE_FLAGS for name in given_names(settings.columns, role) if name in keys]
    usual = [match.name for role in EPISODE_FLAGS for match in best_matches(role, keys, Container.ARRAYS)]
    return named + usual


def _single_value(group: h5py.Group, key: str) -> float:
    is_attribute = key in group.attrs and key not in group
    stored = group.attrs.get_id(key) if is_attribute else child(group, key)
    if getattr(stored, "shape", None) != () or stored.dtype.kind not in "biuf":
        raise Unreadable(f"`{group.name.lstrip('/')}/{key}` is not a single flag.")
    return float(group.attrs[key] if is_attribute else stored[()])


def _require_lengths(key: str, lengths: np.ndarray, steps: np.ndarray, groups: list[h5py.Group]) -> None:
    """Raises unless the array has a row for each step of every episode, or in every episode one more."""
    surplus = lengths - steps
    is_unfit = surplus != (1 if np.median(surplus) == 1 else 0)
    if is_unfit.any():
        index = is_unfit.argmax()
        name = f"{groups[index].name}/{key}".lstrip("/")
        raise Unreadable(f"`{name}` has {lengths[index]:,} rows, but there are {steps[index]:,} actions.")


def _joined(key: str, parts: list[Any]) -> Any:
    """Returns arrays, or dicts of them, as one. None stands for an array that holds no numbers."""
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, Mapping) and part.keys() == parts[0].keys() for part in parts):
        return {name: _joined(f"{key}/{name}", [part[name] for part in parts]) for name in parts[0]}
    are_arrays = all(isinstance(part, h5py.Dataset) and part.shape for part in parts)
    if not are_arrays or len({part.shape[1:] for part in parts}) > 1:
        raise Unreadable(f"`{key}` does not have rows of one shape in every episode's group.")
    return _JoinedArrays(parts)


class _JoinedArrays:
    """Stored arrays end to end, which are read only for a slice."""

    def __init__(self, parts: list[h5py.Dataset]) -> None:
        self._parts = parts
        self.lengths = np.array([part.shape[0] for part in parts])
        self._stops = self.lengths.cumsum()
        self.shape = (int(self._stops[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in parts})

    def __getitem__(self, chosen: slice) -> np.ndarray:
        start, stop, _ = chosen.indices(self.shape[0])
        rows = [np.empty((0, *self.shape[1:]), self.dtype)]
        first, last = self._stops.searchsorted([start, stop - 1], side="right")
        for index in range(first, last + 1) if start < stop else ():
            offset = int(self._stops[index] - self.lengths[index])
            rows.append(self._parts[index][max(start - offset, 0) : stop - offset])
        return np.concatenate(rows)
