"""Casts stored arrays to the types of an `Episode`, and refuses any that would change meaning on the way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, same_elements
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

FieldPath = tuple[str | int, ...]
MASK_KEY = "action_mask"
_NO_MASKS = f"To do without, set dataset.columns.ignore=[{MASK_KEY}]."
_ROUNDING = 1e-6  # by which a softmax in float32 may pass 1


def field_of(path: FieldPath, shape: tuple[int, ...], dtype: Any) -> Field:
    """The field for a stored array: floats of any width become float32."""
    stored = np.dtype(dtype)
    field = Field(path, tuple(map(int, shape)), "float32" if stored.kind == "f" else stored.name)
    if stored.kind not in "biuf":
        raise Unreadable(f"{field.name} holds {stored.name} values, not numbers.")
    if any(size < 1 for size in field.shape):
        raise Unreadable(f"{field.name} has the shape {list(field.shape)}; it must be fixed and not empty.")
    return field


def nested_leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """The arrays inside dicts and tuples, in the order of a spec's fields."""
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from nested_leaves(value[key], (*path, str(key)))
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from nested_leaves(item, (*path, position))
    else:
        yield path, value


def per_step(values: Any, name: str) -> np.ndarray:
    """One number per step. A column of shape [N, 1] would broadcast silently against one of shape [N]."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise Unreadable(f"{name} holds values that are missing or not numbers.")
    if array.ndim == 0 or any(size != 1 for size in array.shape[1:]):
        raise Unreadable(f"{name} has the shape {list(array.shape)}; there must be one number per step.")
    return array.reshape(len(array))


def flags(values: Any, name: str) -> np.ndarray:
    array = per_step(values, name)
    if array.dtype.kind != "b" and (wrong := (array != 0) & (array != 1)).any():
        row = wrong.argmax()
        raise Unreadable(f"{name}[{row}] is {array[row]}; a flag is 0 or 1.")
    return array != 0


def action_rows(values: Any) -> np.ndarray:
    """Numbers of one shape for every step."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise Unreadable("actions do not have the same shape at every step.") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise Unreadable(f"actions holds values that are missing or not numbers. {SUPPORTED}")
    return array


def discrete_actions(values: Any) -> np.ndarray:
    array = per_step(values, "actions")
    if array.dtype.kind == "f" and (wrong := np.isfinite(array) & (array != np.floor(array))).any():
        step = wrong.argmax()
        raise Unreadable(
            f"step {step}: the action {array[step]:g} is continuous, in a log of discrete actions."
        )
    if (wrong := ~(np.abs(array.astype(np.float64)) < 2**31)).any():
        step = wrong.argmax()
        raise Unreadable(f"step {step}: {array[step]} is not an action.")
    return array.astype(np.int64)


def checked_episode(episode: Episode, spec: ObservationSpec, action: ActionSpec | None) -> Episode:
    return next(iter(checked_block(EpisodeBlock.of(episode), spec, action)))


def checked_block(block: EpisodeBlock, spec: ObservationSpec, action: ActionSpec | None) -> EpisodeBlock:
    """Messages count steps from the start of the block."""
    with np.errstate(over="ignore", invalid="ignore"):
        if action and not action.discrete:
            actions = _vector_actions(block.actions, action)
        else:
            actions = discrete_actions(block.actions)
        rewards = per_step(block.rewards, "rewards")
        if len(rewards) != len(actions):
            raise Unreadable(f"has {len(actions)} actions but {len(rewards)} rewards.")
        if len(block.observations) != len(spec.fields):
            raise Unreadable(f"has {len(block.observations)} arrays per observation, not {spec.describe()}.")
        observations = tuple(
            checked_observations(np.asarray(leaf), field, block, nullable=bool(spec.features))
            for leaf, field in zip(block.observations, spec.fields, strict=True)
        )
        rewards = _finite(rewards, rewards.astype(np.float32), "the reward")
    if action and action.discrete:
        _require_known(actions, action)
    masks = block.masks
    if action and masks is not None:
        if masks.shape != (len(observations[0]), action.count):
            raise Unreadable(
                f"its masks have the shape {list(masks.shape)}, for {action.count} actions. {_NO_MASKS}"
            )
        if masks.dtype != bool and (wrong := (masks != 0) & (masks != 1)).any():
            raise Unreadable(f"{_first(masks, wrong, MASK_KEY)}; a mask holds 0 or 1. {_NO_MASKS}")
        masks = masks.astype(bool, copy=False)
    if ((block.leads < 0) | (block.leads > block.lengths)).any():
        raise Unreadable(f"claims {block.leads[0]} leading steps, out of {len(actions)}.")
    truncated = block.truncated & ~block.terminated
    block = replace(
        block, observations=observations, actions=actions, rewards=rewards, truncated=truncated, masks=masks
    )
    if block.propensities is None:
        return block
    propensities = checked_propensities(block.propensities, len(actions), density=actions.dtype.kind == "f")
    return replace(block, propensities=propensities)


def checked_propensities(values: Any, steps: int, *, density: bool) -> np.ndarray:
    stored = per_step(values, "propensities")
    if len(stored) != steps:
        raise Unreadable(f"has {steps} actions but {len(stored)} propensities.")
    with np.errstate(over="ignore"):
        cast = stored.astype(np.float32)
    most = np.finfo(np.float32).max if density else np.float32(1 + _ROUNDING)
    if (wrong := ~((cast > 0) & (cast <= most))).any():
        rule = "density at the action that it took, so above 0"
        if not density:
            rule = "probability of the action that it took, so above 0 and at most 1"
        raise Unreadable(f"{_first(stored, wrong, 'the propensity')}. It is the logger's {rule}.")
    return cast if density else np.minimum(cast, 1)


def found_propensities(
    load: Callable[[], Any], steps: int, action: ActionSpec | None, notes: Notes, name: str
) -> np.ndarray | None:
    """Those that a format holds unasked. Training needs none, so faulty ones cost only a warning."""
    try:
        return checked_propensities(load(), steps, density=bool(action and action.low))
    except Unreadable:
        notes.warn(
            f"`{name}` lacks the probability of the action that was taken at some steps, so it is not used."
        )
        return None


def _vector_actions(values: Any, action: ActionSpec) -> np.ndarray:
    """A Box's actions, or the MultiDiscrete ones that `record` writes, as [steps, *shape]."""
    stored = action_rows(values)
    if not same_elements(stored.shape[1:], action.shape):
        raise Unreadable(f"has actions of shape {list(stored.shape[1:])}, not {list(action.shape)}.")
    stored = stored.reshape(len(stored), *action.shape)
    return _finite(stored, stored.astype(np.float32 if action.low else np.int64), "the action")


def _require_known(actions: np.ndarray, action: ActionSpec) -> None:
    if (wrong := ~action.includes(actions)).any():
        step = wrong.argmax()
        raise Unreadable(
            f"step {step}: the action {actions[step]} is outside the {action.count} actions from "
            f"{action.start} to {max(action.numbers, default=action.start + action.count - 1)}. "
            "Check dataset.action_count and dataset.action_start."
        )


def checked_observations(
    stored: np.ndarray, field: Field, block: EpisodeBlock, *, nullable: bool = False
) -> np.ndarray:
    """In a `nullable` one, which is a table's, NaN stands for a missing value."""
    steps = len(block.actions)
    if stored.shape != (needed := (steps + len(block.ids), *field.shape)):
        raise Unreadable(
            f"{field.name} has the shape {list(stored.shape)}; {steps} steps need {list(needed)}."
        )
    if stored.dtype.kind not in "biuf":
        raise Unreadable(f"{field.name} holds values that are missing or not numbers.")
    cast = stored.astype(field.dtype, copy=False)
    if cast.dtype.kind == "f":
        single = cast.astype(np.float32, copy=False)
        if np.isfinite(single).all() or (nullable and not np.isinf(single).any()):
            return cast
        # Nothing is bootstrapped from a terminal observation, but NaN times a discount of zero is still NaN.
        final, cast = block.final_rows[block.terminated & (block.lengths > 0)], cast.copy()
        final = final[~np.isfinite(cast[final].astype(np.float32)).all(axis=tuple(range(1, cast.ndim)))]
        cast[final] = cast[final - 1]
        return _finite(stored, cast, field.name)
    if cast.dtype != stored.dtype and (wrong := cast != stored).any():
        raise Unreadable(f"{_first(stored, wrong, field.name)}, which {field.dtype} cannot hold.")
    if field.counts:
        index = cast.reshape(len(cast), -1).astype(np.int64) - np.asarray(field.starts or 0)
        if (wrong := (index < 0) | (index >= np.asarray(field.counts))).any():
            raise Unreadable(f"{_first(stored, wrong.reshape(stored.shape), field.name)}, outside its space.")
    return cast


def _finite(stored: np.ndarray, cast: np.ndarray, name: str) -> np.ndarray:
    if not (finite := np.isfinite(cast.astype(np.float32, copy=False))).all():
        raise Unreadable(f"{_first(stored, ~finite, name)}, which is not a finite float32.")
    return cast


def _first(stored: np.ndarray, wrong: np.ndarray, name: str) -> str:
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"step {index[0]}: {name} holds {stored[index]}"
