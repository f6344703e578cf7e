"""Compares two tasks, and says in words how they differ. `reconcile` decides which have to match."""

from dataclasses import replace

import numpy as np

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.spaces.box_actions import bounds_text, states_bounds
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec


def require_same_task(first: TaskSpec, second: TaskSpec, names: tuple[str, str]) -> None:
    """Raises an InputError unless weights that fit one task fit the other. `names` says whose each is."""
    require_same_observations(first.observation, second.observation, names)
    if replace(first.action, labels=()) == replace(second.action, labels=()):
        return
    advice = ""
    may_lack_actions = first.observation.features or first.action.count < second.action.count
    if may_lack_actions and first.action.discrete and second.action.discrete:
        advice = (
            " A run on a log has only the log's actions, unless it names the env or dataset.action_count."
        )
    elif first.action.low and second.action.low and first.action.dtype is None:
        advice = " A run that learns from a log takes the env's bounds if it names the env."
    first_name, second_name = names
    raise InputError(
        f"{first_name} has {describe_actions(first.action)}, but {second_name} has "
        f"{describe_actions(second.action)}.{advice}"
    )


def same_structure(first: ActionSpec, second: ActionSpec) -> bool:
    """Returns whether two actions have the same parts and choices. Their Boxes may differ in their bounds."""

    def structure(action: ActionSpec) -> list[object]:
        parts = [(part.path, part.spec.elements, part.spec.continuous) for part in action.parts]
        choices = [(each.count, each.start, each.numbers) for each in action.element_specs if each.discrete]
        return [parts, choices, action.elements]

    return structure(first) == structure(second)


def require_same_observations(
    first: ObservationSpec, second: ObservationSpec, names: tuple[str, str]
) -> None:
    """Raises an InputError unless the two differ only by axes of length 1, or by dtypes that scale alike."""
    if len(first.fields) == len(second.fields) and all(map(_interchangeable, first.fields, second.fields)):
        return
    advice = ""
    if any(map(channel_axes, first.fields, second.fields)):
        advice = " A log's images are put in the env's order if the run that learns from it names the env."
    elif {field.path for field in first.fields} < {field.path for field in second.fields}:
        advice = " An env's other keys can be left out with env.ignore_keys."
    first_name, second_name = names
    raise InputError(
        f"{first_name} has {first.describe()}, but {second_name} has {second.describe()}.{advice}"
    )


def _interchangeable(first: Field, second: Field) -> bool:
    one_hot = bool(first.counts or second.counts)
    return _same_path_and_axes(first, second) and (one_hot or _scaled_alike(first, second))


def _same_path_and_axes(first: Field, second: Field) -> bool:
    first_axes = [size for size in first.shape if size != 1]
    second_axes = [size for size in second.shape if size != 1]
    return first.path == second.path and first_axes == second_axes


def _scaled_alike(first: Field, second: Field) -> bool:
    """Returns whether both hold bytes or neither does. Networks scale bytes, and no other numbers."""
    return (first.dtype == "uint8") == (second.dtype == "uint8")


def channel_axes(logged: Field, wanted: Field) -> tuple[int, int] | None:
    """Returns the axes from and to which an image's channels have to move, if it differs in that alone."""
    if logged.layout in ("none", "HW") or wanted.counts or _same_path_and_axes(logged, wanted):
        return None
    *frames, first, middle, last = logged.shape
    if logged.layout.endswith("CHW"):
        return (-3, -1) if wanted.shape == (*frames, middle, last, first) else None
    return (-1, -3) if wanted.shape == (*frames, last, first, middle) else None


def require_known_values(trained: ObservationSpec, env: ObservationSpec, name: str) -> None:
    """Raises an InputError unless the policy has a code for each of the env's values, and scales them alike."""
    for trained_field, env_field in zip(trained.fields, env.fields, strict=True):
        if trained_field.counts:
            fits = _has_codes_for(trained_field, env_field)
        else:
            fits = _scaled_alike(trained_field, env_field)
        if not fits:
            raise InputError(
                f"{name} takes {trained_field.name} as {_describe_values(trained_field)}, but the env gives "
                f"{_describe_values(env_field)}. "
                "Give the env the space that the policy was trained on, or train that again with this env."
            )


def _has_codes_for(trained: Field, env: Field) -> bool:
    if not env.counts:
        return False
    starts_inside = np.greater_equal(env.starts, trained.starts)
    ends_inside = np.add(env.starts, env.counts) <= np.add(trained.starts, trained.counts)
    return bool(np.all(starts_inside & ends_inside))


def _describe_values(field: Field) -> str:
    if field.counts:
        return f"one of {listing(field.counts)} values from {listing(field.starts)}"
    return f"{field.dtype} numbers"


def describe_actions(action: ActionSpec) -> str:
    """Returns words that can follow "has", such as "3 actions from 1"."""
    if action.parts:
        parts = "; ".join(f"{part.name}: {describe_actions(part.spec)}" for part in action.parts)
        return f"composite actions ({parts})"
    if not action.discrete:
        kind = "continuous" if action.low else "MultiDiscrete"
        bounds = f" in {bounds_text(action.low, action.high)}" if states_bounds(action) else ""
        values = f" with {listing(action.counts)} values" if action.counts else ""
        return f"{kind} actions of shape {action.shape}{bounds}{values}"
    if action.numbers:
        return f"the actions {listing(action.numbers)}"
    if action.start:
        return f"{action.count} actions from {action.start}"
    return f"{action.count} actions"


def presets_for(action: ActionSpec, *, online: bool) -> str:
    """Returns the presets to suggest for these actions, in words."""
    if action.low:
        return "sac or ppo" if online else "offline-continuous"
    if action.mixed:
        return "ppo" if online else "offline with agent.name=bc"
    if online:
        return "dqn or ppo"
    return "offline" if action.discrete else "offline-cql"
