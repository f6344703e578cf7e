"""Casts stored arrays to the types of an `Episode`, and refuses any that would change meaning on the way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, same_elements
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

FieldPath = tuple[str | int, ...]
MASK_KEY = "action_mask"
_NO_MASKS = f"To do without, set dataset.columns.ignore=[{MASK_KEY}]."
_ROUNDING = 1e-6  # by which a softmax in float32 may pass 1


def field_of(path: FieldPath, shape: tuple[int, ...], dtype: DTypeLike) -> Field:
    """Returns the field for a stored array. Floats of any width become float32."""
    stored = np.dtype(dtype)
    field = Field(path, tuple(map(int, shape)), "float32" if stored.kind == "f" else stored.name)
    if stored.kind not in "biuf":
        raise Unreadable(f"{field.name} holds {stored.name} values, not numbers.")
    if any(size < 1 for size in field.shape):
        raise Unreadable(f"{field.name} has the shape {list(field.shape)}; it must be fixed and not empty.")
    return field


def nested_leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yields the arrays inside dicts and tuples with their paths, in the order of a spec's fields."""
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield from nested_leaves(value[key], (*path, str(key)))
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from nested_leaves(item, (*path, position))
    else:
        yield path, value


def per_step(values: ArrayLike, name: str) -> np.ndarray:
    """Returns one number per step, as [N]. A column [N, 1] would broadcast silently against that."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise Unreadable(f"{name} holds values that are missing or not numbers.")
    if array.ndim == 0 or any(size != 1 for size in array.shape[1:]):
        raise Unreadable(f"{name} has the shape {list(array.shape)}; there must be one number per step.")
    return array.reshape(len(array))


def flags(values: ArrayLike, name: str) -> np.ndarray:
    """Returns one bool per step, and refuses any value but 0 and 1."""
    array = per_step(values, name)
    if array.dtype != bool:
        wrong = (array != 0) & (array != 1)
        if wrong.any():
            row = wrong.argmax()
            raise Unreadable(f"{name}[{row}] is {array[row]}; a flag is 0 or 1.")
    return array != 0


def action_rows(values: ArrayLike) -> np.ndarray:
    """Returns actions as [steps, ...], and refuses any that are not numbers of one shape."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise Unreadable("actions do not have the same shape at every step.") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise Unreadable(f"actions holds values that are missing or not numbers. {SUPPORTED}")
    return array


def discrete_actions(values: ArrayLike) -> np.ndarray:
    """Returns one whole number per step, as int64."""
    array = per_step(values, "actions")
    if array.dtype.kind == "f":
        fractional = np.isfinite(array) & (array != np.floor(array))
        if fractional.any():
            step = fractional.argmax()
            raise Unreadable(
                f"step {step}: the action {array[step]:g} is continuous, in a log of discrete actions."
            )
    fits = np.abs(array.astype(np.float64)) < 2**31  # false for NaN too
    if not fits.all():
        step = fits.argmin()
        raise Unreadable(f"step {step}: {array[step]} is not an action.")
    return array.astype(np.int64)


def checked_episode(episode: Episode, spec: ObservationSpec, action: ActionSpec | None) -> Episode:
    (checked,) = checked_block(EpisodeBlock.of(episode), spec, action)
    return checked


def checked_block(block: EpisodeBlock, spec: ObservationSpec, action: ActionSpec | None) -> EpisodeBlock:
    """Returns the block with every array cast and checked. Messages count steps from the start of the block."""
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
    masks = block.masks
    if action and masks is not None:
        masks = _checked_masks(masks, len(observations[0]), action.count)
    if action and action.discrete:
        _require_known_actions(actions, action)
    if ((block.leads < 0) | (block.leads > block.lengths)).any():
        raise Unreadable(f"claims {block.leads[0]} leading steps, out of {len(actions)}.")
    propensities = block.propensities
    if propensities is not None:
        propensities = checked_propensities(propensities, len(actions), density=actions.dtype.kind == "f")
    return replace(
        block,
        observations=observations,
        actions=actions,
        rewards=rewards,
        truncated=block.truncated & ~block.terminated,
        masks=masks,
        propensities=propensities,
    )


def _checked_masks(masks: np.ndarray, rows: int, action_count: int) -> np.ndarray:
    if masks.shape[:1] != (rows,) or masks.size != rows * action_count:
        found = f"masks of the shape {list(masks.shape)}" if masks.size else "no masks that can be read"
        raise Unreadable(
            f"has {found}, and needs one of {action_count} values for each of its {rows} observations. {_NO_MASKS}"
        )
    masks = masks.reshape(rows, action_count)
    if masks.dtype != bool:
        wrong = (masks != 0) & (masks != 1)
        if wrong.any():
            raise Unreadable(f"{_describe_first(masks, wrong, MASK_KEY)}; a mask holds 0 or 1. {_NO_MASKS}")
    return masks.astype(bool, copy=False)


def checked_propensities(values: ArrayLike, steps: int, *, density: bool) -> np.ndarray:
    """Returns the behaviour policy's probability of each step's action. For a Box, it is a `density`."""
    stored = per_step(values, "propensities")
    if len(stored) != steps:
        raise Unreadable(f"has {steps} actions but {len(stored)} propensities.")
    with np.errstate(over="ignore"):
        cast = stored.astype(np.float32)
    if density:
        highest = np.finfo(np.float32).max
        rule = "density at the action that it took, so above 0"
    else:
        highest = np.float32(1 + _ROUNDING)
        rule = "probability of the action that it took, so above 0 and at most 1"
    valid = (cast > 0) & (cast <= highest)
    if not valid.all():
        raise Unreadable(
            f"{_describe_first(stored, ~valid, 'the propensity')}. It is the behaviour policy's {rule}."
        )
    return cast if density else np.minimum(cast, 1)


def found_propensities(
    load: Callable[[], ArrayLike], steps: int, action: ActionSpec | None, notes: Notes, name: str
) -> np.ndarray | None:
    """Returns propensities that a format holds unasked, or None with a warning if they are faulty.

    Training needs none, so faulty ones are no reason to refuse the log.
    """
    try:
        return checked_propensities(load(), steps, density=bool(action and action.low))
    except Unreadable:
        notes.warn(
            f"`{name}` lacks the probability of the action that was taken at some steps, so it is not used."
        )
        return None


def _vector_actions(values: ArrayLike, action: ActionSpec) -> np.ndarray:
    """Returns any actions but Discrete ones as [steps, *shape]. Composite ones are flat."""
    stored = action_rows(values)
    if not same_elements(stored.shape[1:], action.shape):
        raise Unreadable(f"has actions of shape {list(stored.shape[1:])}, not {list(action.shape)}.")
    stored = stored.reshape(len(stored), *action.shape)
    if action.continuous:
        return _finite(stored, stored.astype(np.float32), "the action")
    flat = _finite(stored, stored, "the action").reshape(len(stored), action.elements)
    for values, element in zip(flat.T, action.element_specs[: len(action.counts)], strict=False):
        unknown = ~element.includes(values)
        if unknown.any():
            raise Unreadable(f"{_describe_first(values, unknown, 'the action')}, which is outside its space.")
    return stored.astype(np.float64 if action.mixed else np.int64)


def _require_known_actions(actions: np.ndarray, action: ActionSpec) -> None:
    known = action.includes(actions)
    if not known.all():
        step = known.argmin()
        highest = max(action.numbers, default=action.start + action.count - 1)
        raise Unreadable(
            f"step {step}: the action {actions[step]} is outside the {action.count} actions from "
            f"{action.start} to {highest}. Check dataset.action_count and dataset.action_start."
        )


def checked_observations(
    stored: np.ndarray, field: Field, block: EpisodeBlock, *, nullable: bool = False
) -> np.ndarray:
    """Returns one array of the block's observations in the field's dtype.

    A table's array is `nullable`: in it, NaN stands for a missing value.
    """
    steps = len(block.actions)
    needed_shape = (steps + len(block.ids), *field.shape)
    if stored.shape != needed_shape:
        raise Unreadable(
            f"{field.name} has the shape {list(stored.shape)}; {steps} steps need {list(needed_shape)}."
        )
    if stored.dtype.kind not in "biuf":
        raise Unreadable(f"{field.name} holds values that are missing or not numbers.")
    cast = stored.astype(field.dtype, copy=False)
    if cast.dtype.kind != "f":
        _require_exact_integers(stored, cast, field)
        return cast
    as_float32 = cast.astype(np.float32, copy=False)
    if np.isfinite(as_float32).all() or (nullable and not np.isinf(as_float32).any()):
        return cast
    return _finite(stored, _with_finite_terminals(cast, block), field.name)


def _with_finite_terminals(observations: np.ndarray, block: EpisodeBlock) -> np.ndarray:
    """Returns a copy in which the observation before stands in for a terminal one that is not finite.

    Nothing is bootstrapped from a terminal observation, but NaN times a discount of zero is still NaN.
    """
    terminal_rows = block.final_rows[block.terminated & (block.lengths > 0)]
    finite = np.isfinite(observations[terminal_rows].astype(np.float32))
    faulty_rows = terminal_rows[~finite.all(axis=tuple(range(1, observations.ndim)))]
    repaired = observations.copy()
    repaired[faulty_rows] = observations[faulty_rows - 1]
    return repaired


def _require_exact_integers(stored: np.ndarray, cast: np.ndarray, field: Field) -> None:
    """Refuses values that the cast has changed, and those outside a discrete space."""
    if cast.dtype != stored.dtype:
        changed = cast != stored
        if changed.any():
            raise Unreadable(
                f"{_describe_first(stored, changed, field.name)}, which {field.dtype} cannot hold."
            )
    if field.counts:
        index = cast.reshape(len(cast), -1).astype(np.int64) - np.asarray(field.starts or 0)
        outside = ((index < 0) | (index >= np.asarray(field.counts))).reshape(stored.shape)
        if outside.any():
            raise Unreadable(f"{_describe_first(stored, outside, field.name)}, outside its space.")


def _finite(stored: np.ndarray, cast: np.ndarray, name: str) -> np.ndarray:
    """Returns `cast` if all of it is finite as float32. A refusal quotes the value as it was `stored`."""
    finite = np.isfinite(cast.astype(np.float32, copy=False))
    if not finite.all():
        raise Unreadable(f"{_describe_first(stored, ~finite, name)}, which is not a finite float32.")
    return cast


def _describe_first(stored: np.ndarray, wrong: np.ndarray, name: str) -> str:
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"step {index[0]}: {name} holds {stored[index]}"
