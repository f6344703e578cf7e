"""Turns an env's Gymnasium spaces into specs."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

SpacePath = tuple[str | int, ...]

_MOST_BOX_VALUES = 65_536  # each is an output of the network


def observation_spec(space: gym.Space, ignore_keys: Sequence[str] = ()) -> ObservationSpec:
    """Without text, and without the keys that `ignore_keys` names."""
    kept = [leaf for leaf in _leaves(space) if not _is_named(leaf[0], ignore_keys) and not _is_text(*leaf)]
    if not kept:
        raise InputError(f"nothing is left of the observation {space} without its text and env.ignore_keys.")
    return ObservationSpec(tuple(_field(*leaf) for leaf in kept))


def observation_warnings(space: gym.Space, ignore_keys: Sequence[str]) -> Iterator[str]:
    leaves = list(_leaves(space))
    names = [name for path, _ in leaves for name in _names(path)]
    for key in ignore_keys:
        if key not in names:
            yield f"env.ignore_keys names {key}, which is no key of the observation.{suggestion(key, names)}"
    for path, leaf in leaves:
        if _is_text(path, leaf) and not _is_named(path, ignore_keys):
            yield (
                f"{Field(path, (), '').name} is text, so the policy does not see it. If it matters, encode it "
                f"as numbers; if not, set env.ignore_keys=[{_key(path)}]."
            )
    fields = observation_spec(space, ignore_keys).fields
    yield from filter(None, (field.layout_warning for field in fields))


def has_only(space: gym.Space, spec: ObservationSpec) -> bool:
    """Whether the spec leaves none of the space out."""
    return [path for path, _ in _leaves(space)] == [field.path for field in spec.fields]


def _leaves(space: gym.Space, path: SpacePath = ()) -> Iterator[tuple[SpacePath, gym.Space]]:
    if isinstance(space, spaces.Dict) and len(space) and all(isinstance(key, str) for key in space):
        for key in sorted(space):
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple) and len(space):
        for position, child in enumerate(space):
            yield from _leaves(child, (*path, position))
    else:
        yield path, space


def _key(path: SpacePath, separator: str = "/") -> str:
    return separator.join(map(str, path))


def _names(path: SpacePath) -> list[str]:
    """What `env.ignore_keys` may call this array, or a Dict or Tuple around it."""
    return [_key(path[:depth], separator) for separator in "/." for depth in range(1, len(path) + 1)]


def _is_named(path: SpacePath, keys: Sequence[str]) -> bool:
    return any(name in keys for name in _names(path))


def _is_text(path: SpacePath, space: gym.Space) -> bool:
    """By dtype, since MiniGrid's mission is a space of its own kind."""
    return bool(path) and getattr(getattr(space, "dtype", None), "kind", None) in ("U", "S")


def _field(path: SpacePath, space: gym.Space) -> Field:
    if isinstance(space, spaces.Discrete):
        return Field(path, (), "int64", (int(space.n),), (int(space.start),))
    if isinstance(space, spaces.MultiDiscrete):
        return Field(path, _shape(space), "int64", _flat(space.nvec), _flat(space.start))
    if isinstance(space, spaces.MultiBinary):
        return Field(path, _shape(space), "int8")
    if isinstance(space, spaces.Box) and space.low.size:
        high = max(int(space.high.max()), 1) if space.dtype == np.uint8 else 255
        return Field(path, _shape(space), str(space.dtype), high=high)
    raise _refusal(
        f"the env's {Field(path, (), '').name} is",
        space,
        "Observations may be Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Tuple or a Dict with "
        "text keys." + f" To leave it out, set env.ignore_keys=[{_key(path)}]." * bool(path),
    )


def action_spec(space: gym.Space) -> ActionSpec:
    if isinstance(space, spaces.Discrete):
        return ActionSpec(int(space.n), int(space.start), dtype=str(space.dtype))
    if isinstance(space, spaces.MultiDiscrete):
        return _choices(space, _flat(space.nvec), _flat(space.start))
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return _choices(space, (2,) * size, (0,) * size)
    if not (isinstance(space, spaces.Box) and space.low.size):
        raise _refusal(
            "the env's actions are", space, "They may be Discrete, MultiDiscrete, MultiBinary or Box."
        )
    low, high = _flat(space.low), _flat(space.high)
    if space.low.dtype.kind == "f":
        return ActionSpec(len(low), shape=_shape(space), low=low, high=high, dtype=str(space.dtype))
    counts = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
    if sum(counts) > _MOST_BOX_VALUES:
        raise InputError(
            f"the env's actions are {space}, whose elements have {sum(counts):,} values in all, and at most "
            f"{_MOST_BOX_VALUES:,} are supported. Narrow its bounds, or take floats and round them in the env."
        )
    return _choices(space, counts, tuple(map(int, low)))


def _choices(space: gym.Space, counts: tuple[int, ...], starts: tuple[int, ...]) -> ActionSpec:
    return ActionSpec(sum(counts), shape=_shape(space), counts=counts, starts=starts, dtype=str(space.dtype))


def is_from_old_gym(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "gym" for kind in type(value).__mro__)


def _refusal(subject: str, space: Any, supported: str) -> InputError:
    if is_from_old_gym(space):
        supported = "This space is from `gym`, not `gymnasium`. Build it from gymnasium.spaces."
    return InputError(f"{subject} {space}. {supported}")


def _shape(space: gym.Space) -> tuple[int, ...]:
    return tuple(int(size) for size in space.shape or ())


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
