"""Settles what the policy sees and does when an env, a dataset and earlier weights each have a say."""

from dataclasses import replace

import numpy as np

from hvd_rl.datasets.dataset import Dataset
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec


def _outline(spec: ObservationSpec) -> list[object]:
    return [(field.path, [size for size in field.shape if size != 1]) for field in spec.fields]


def require_same_observations(
    first: ObservationSpec, second: ObservationSpec, names: tuple[str, str]
) -> None:
    """They may differ by axes of length 1, and in dtype as long as that does not change the scaling."""
    same = _outline(first) == _outline(second) and all(
        (one.dtype == "uint8") == (other.dtype == "uint8") or one.counts or other.counts
        for one, other in zip(first.fields, second.fields, strict=True)
    )
    if not same:
        raise InputError(f"{names[0]} has {first.describe()}, but {names[1]} has {second.describe()}.")


def require_same_task(first: TaskSpec, second: TaskSpec, names: tuple[str, str]) -> None:
    require_same_observations(first.observation, second.observation, names)
    if replace(first.action, labels=()) != replace(second.action, labels=()):
        actions = [describe_actions(task.action) for task in (first, second)]
        raise InputError(f"{names[0]} has {actions[0]}, but {names[1]} has {actions[1]}.")


def describe_actions(action: ActionSpec) -> str:
    if not action.discrete:
        return f"{'continuous' if action.low else 'MultiDiscrete'} actions of shape {action.shape}"
    return f"{action.count} actions" + (f" from {action.start}" if action.start else "")


def dataset_observations(dataset: Dataset, wanted: ObservationSpec | None, name: str) -> ObservationSpec:
    """The dataset's spec, in the form of the env or the policy that `name` stands for, if there is one."""
    own = dataset.observation_spec
    if wanted is None:
        return own
    require_same_observations(own, wanted, (dataset.name, name))
    return ObservationSpec(tuple(map(_widest, own.fields, wanted.fields)), own.features or wanted.features)


def _widest(logged: Field, wanted: Field) -> Field:
    """A log of floats is never rounded to fit an env's integers."""
    rounds = np.dtype(logged.dtype).kind == "f" and np.dtype(wanted.dtype).kind != "f"
    return replace(logged, shape=wanted.shape) if rounds else wanted


def dataset_actions(
    dataset: Dataset, logged: tuple[int, int], wanted: ActionSpec | None, name: str, labels_given: bool
) -> ActionSpec:
    """`logged`: the lowest and the highest action in all shards."""
    stated, (lowest, highest) = dataset.action_spec, logged
    if wanted is None:
        return stated or ActionSpec(highest - min(lowest, 0) + 1, min(lowest, 0))
    if stated and stated.labels and not (wanted.labels or labels_given):
        raise InputError(
            f"{dataset.name} has text actions, and {name} has numbered ones. List the texts in its order in "
            "dataset.action_labels."
        )
    inside = wanted.discrete and wanted.start <= lowest and highest < wanted.start + wanted.count
    if not inside or (stated and (stated.count, stated.start) != (wanted.count, wanted.start)):
        own = describe_actions(stated) if stated else f"actions from {lowest} to {highest}"
        raise InputError(f"{dataset.name} has {own}, but {name} has {describe_actions(wanted)}.")
    return stated or wanted
