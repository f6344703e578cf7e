"""Turns an env's Gymnasium spaces into specs."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.spaces import ActionPart, ActionSpec, Field, ObservationSpec

SpacePath = tuple[str | int, ...]  # the Dict keys and Tuple positions that lead to a space

_MOST_INTEGER_BOX_VALUES = 65_536  # each is an output of the network


def observation_spec(space: gym.Space, ignore_keys: Sequence[str] = ()) -> ObservationSpec:
    """Returns the spec of the space's arrays, without text and without the keys that `ignore_keys` names."""
    fields = tuple(
        _field(path, leaf)
        for path, leaf in _leaves(space)
        if not _is_ignored(path, ignore_keys) and not _is_nested_text(path, leaf)
    )
    if not fields:
        raise InputError(f"nothing is left of the observation {space} without its text and env.ignore_keys.")
    return ObservationSpec(fields)


def unknown_key_problems(space: gym.Space, ignore_keys: Sequence[str]) -> Iterator[str]:
    """Yields a message for each of `ignore_keys` that leaves nothing out."""
    paths = [path for path, _ in _leaves(space)]
    known_keys = [key for path in paths for key in _keys_that_cover(path)]
    for key in ignore_keys:
        if key in known_keys:
            continue
        if known_keys:
            hint = suggestion(key, known_keys) or f" Its keys are {', '.join(map(_key, paths))}."
        else:
            hint = " That is one array, without keys."
        yield f"env.ignore_keys names {key}, which is no key of the observation.{hint}"


def unseen_text(space: gym.Space, ignore_keys: Sequence[str]) -> list[SpacePath]:
    """Returns the paths of the text that is left out of the observation without being named in `ignore_keys`."""
    return [
        path
        for path, leaf in _leaves(space)
        if _is_nested_text(path, leaf) and not _is_ignored(path, ignore_keys)
    ]


def varying_text_problem(path: SpacePath) -> str:
    """Returns why an env is refused whose text at `path` is not always the same."""
    return (
        f"{_field_name(path)} is text that varies, and a policy cannot see text. If it matters, encode it as "
        f"numbers; if not, set env.ignore_keys=[{_key(path)}]."
    )


def field_bounds(field: Field, observation_space: gym.Space) -> np.ndarray | None:
    """Returns the field's low and high bounds as [2, elements], or None for a discrete space."""
    space: Any = observation_space
    for key in field.path:
        space = space[key]
    if isinstance(space, spaces.Box):
        return np.stack([space.low.ravel(), space.high.ravel()])
    if isinstance(space, spaces.MultiBinary):
        return np.stack([np.zeros(space.shape).ravel(), np.ones(space.shape).ravel()])
    return None


def covers_whole_space(spec: ObservationSpec, space: gym.Space) -> bool:
    """Returns whether the spec leaves none of the space out."""
    return [path for path, _ in _leaves(space)] == [field.path for field in spec.fields]


def _leaves(space: gym.Space) -> list[tuple[SpacePath, gym.Space]]:
    """Returns an observation's innermost spaces. Dict keys are sorted, so their order never matters."""
    return sorted(innermost_spaces(space), key=lambda leaf: leaf[0])


def innermost_spaces(space: gym.Space, path: SpacePath = ()) -> Iterator[tuple[SpacePath, gym.Space]]:
    """Yields the spaces within any Dicts and Tuples, with their paths."""
    if isinstance(space, spaces.Dict) and len(space) and all(isinstance(key, str) for key in space):
        for key in space:
            yield from innermost_spaces(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple) and len(space):
        for position, child in enumerate(space):
            yield from innermost_spaces(child, (*path, position))
    else:
        yield path, space


def _field_name(path: SpacePath) -> str:
    return Field(path, shape=(), dtype="").name


def _key(path: SpacePath, separator: str = "/") -> str:
    return separator.join(map(str, path))


def _keys_that_cover(path: SpacePath) -> list[str]:
    """Returns what `env.ignore_keys` may call this array, or a Dict or Tuple around it."""
    return [_key(path[:depth], separator) for separator in "/." for depth in range(1, len(path) + 1)]


def _is_ignored(path: SpacePath, ignore_keys: Sequence[str]) -> bool:
    return any(key in ignore_keys for key in _keys_that_cover(path))


def _is_nested_text(path: SpacePath, space: gym.Space) -> bool:
    """Returns whether this is text inside a Dict or Tuple. The dtype tells, since MiniGrid has its own class for it."""
    dtype = getattr(space, "dtype", None)
    return bool(path) and getattr(dtype, "kind", None) in ("U", "S")


def _field(path: SpacePath, space: gym.Space) -> Field:
    if isinstance(space, spaces.Discrete):
        return Field(path, (), "int64", counts=(int(space.n),), starts=(int(space.start),))
    if isinstance(space, spaces.MultiDiscrete):
        return Field(path, _shape(space), "int64", counts=_flat(space.nvec), starts=_flat(space.start))
    if isinstance(space, spaces.MultiBinary):
        return Field(path, _shape(space), "int8")
    if isinstance(space, spaces.Box) and space.low.size:
        high = max(int(space.high.max()), 1) if space.dtype == np.uint8 else 255
        return Field(path, _shape(space), str(space.dtype), high=high)
    advice = (
        "Observations may be Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Tuple or a Dict with "
        "text keys."
    )
    if path:
        advice += f" To leave it out, set env.ignore_keys=[{_key(path)}]."
    raise _unsupported_space(f"the env's {_field_name(path)} is", space, advice)


def action_spec(space: gym.Space) -> ActionSpec:
    """Returns the spec of an action space. MultiBinary and an integer Box become choices, as in MultiDiscrete."""
    parts = [ActionPart(path, _plain_action_spec(path, leaf)) for path, leaf in innermost_spaces(space)]
    return ActionSpec.of_parts(parts) if parts[0].path else parts[0].spec


def _plain_action_spec(path: SpacePath, space: gym.Space) -> ActionSpec:
    if isinstance(space, spaces.Discrete):
        return ActionSpec(int(space.n), int(space.start), dtype=str(space.dtype))
    if isinstance(space, spaces.MultiDiscrete):
        return _multi_discrete_spec(space, counts=_flat(space.nvec), starts=_flat(space.start))
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return _multi_discrete_spec(space, counts=(2,) * size, starts=(0,) * size)
    if isinstance(space, spaces.Box) and space.low.size:
        return _box_action_spec(space)
    raise _unsupported_space(
        f"the part {_key(path)} of the env's actions is" if path else "the env's actions are",
        space,
        "Actions may be Discrete, MultiDiscrete, MultiBinary or Box, alone or in a Tuple or a Dict with text keys.",
    )


def _box_action_spec(space: spaces.Box) -> ActionSpec:
    low = _flat(space.low)
    high = _flat(space.high)
    if space.low.dtype.kind == "f":
        return ActionSpec(len(low), shape=_shape(space), low=low, high=high, dtype=str(space.dtype))
    counts = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
    if sum(counts) > _MOST_INTEGER_BOX_VALUES:
        raise InputError(
            f"the env's actions are {space}, whose elements have {sum(counts):,} values in all, and at most "
            f"{_MOST_INTEGER_BOX_VALUES:,} are supported. Narrow it with env.action_bounds=[low,high], or take "
            "floats and round them in the env."
        )
    return _multi_discrete_spec(space, counts=counts, starts=tuple(map(int, low)))


def _multi_discrete_spec(space: gym.Space, counts: tuple[int, ...], starts: tuple[int, ...]) -> ActionSpec:
    return ActionSpec(sum(counts), shape=_shape(space), counts=counts, starts=starts, dtype=str(space.dtype))


def is_from_old_gym(value: object) -> bool:
    """Returns whether an env or a space is of a class from `gym`, Gymnasium's predecessor."""
    return any(base.__module__.partition(".")[0] == "gym" for base in type(value).__mro__)


def _unsupported_space(subject: str, space: object, advice: str) -> InputError:
    if is_from_old_gym(space):
        advice = "This space is from `gym`, not `gymnasium`. Build it from gymnasium.spaces."
    return InputError(f"{subject} {space}. {advice}")


def _shape(space: gym.Space) -> tuple[int, ...]:
    return tuple(int(size) for size in space.shape or ())


def _flat(values: ArrayLike) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
