"""Arrays of the shape [steps, envs, ...], as a vector env's rollout is saved, seen as a file for each env."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.schema.arrays import END_MARKS, ArrayFile
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.values import nested_leaves

_SAMPLE_SIDE = 32  # steps and envs
# The first axis is time if observations change along it by at most this share of what they do along the second.
_MAX_CHANGE_RATIO = 0.7


def files_by_env(file: ArrayFile, roles: Roles) -> list[ArrayFile]:
    """Returns a file for each env, or none if this one has one row for each step."""
    key = roles.payoff or ""
    shape = (file.shape(key) or ())[:2]
    marks = [(file.shape(roles[role]) or ())[:2] for role in END_MARKS if role in roles]
    if len(shape) < 2 or shape[1] < 2 or shape not in marks:
        return []
    file = replace(file, load=cache(file.load), shape=cache(file.shape))
    leaves = [
        leaf for name in roles.features for _, leaf in nested_leaves(file.load(name)) if leaf is not None
    ]
    if not _first_axis_is_time(leaves, shape[1]):
        raise Unreadable(
            f"`{key}` has the shape {list(shape)}, and the observations do not show that this is [steps, envs] "
            "without padding. Save the arrays of each env or episode as a file of its own, and give their folder."
        )
    return [_file_of_env(file, env, shape[1]) for env in range(shape[1])]


def _first_axis_is_time(leaves: list[Any], envs: int) -> bool:
    """Returns whether these observations follow each other along the first axis, up to its end."""
    # A large compressed array can be read only once.
    if not leaves or not all(hasattr(leaf, "ndim") and leaf.shape[1:2] == (envs,) for leaf in leaves):
        return False

    def elements(rows: slice, env_count: int) -> np.ndarray:
        parts = [np.asarray(leaf[rows, :env_count], float) for leaf in leaves]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1)

    first = elements(slice(_SAMPLE_SIDE), _SAMPLE_SIDE)
    if len(first) < 2:
        return False
    along_steps, along_envs = (np.abs(np.diff(first, axis=axis)).mean((0, 1)) for axis in (0, 1))
    # A clock changes only with time, and a setting only between envs. Neither says which axis that is.
    varies = (along_steps > 0) & (along_envs > 0)
    if not varies.any() or not elements(slice(-2, None), envs).any(axis=(0, 2)).all():
        return False
    ratios = along_steps[varies] / along_envs[varies]
    return bool(np.exp(np.log(ratios).mean()) <= _MAX_CHANGE_RATIO)


def _file_of_env(file: ArrayFile, env: int, envs: int) -> ArrayFile:
    def column(array: Any) -> Any:
        if isinstance(array, Mapping):
            return {key: column(member) for key, member in array.items()}
        return _EnvColumn(array, env) if array is not None and array.shape[1:2] == (envs,) else array

    def shape(key: str) -> tuple[int, ...] | None:
        stored = file.shape(key)
        return (stored[0], *stored[2:]) if stored and stored[1:2] == (envs,) else stored

    return replace(file, load=lambda key: column(file.load(key)), shape=shape)


@dataclass(frozen=True)
class _EnvColumn:
    """One env's rows of a stored array, which are read only for a slice."""

    array: Any
    env: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.array.shape[0], *self.array.shape[2:])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array(self.array[rows, self.env])
