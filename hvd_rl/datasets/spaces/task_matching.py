"""Settles what the policy sees and does when an env, a dataset and earlier weights each have a say."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.spaces.box_actions import bounds_text, same_elements, states_bounds
from hvd_rl.datasets.values import checked_observations
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

ROUNDING = 1e-3  # the share of its range by which a logged action may pass a bound


def _outline(field: Field) -> object:
    return field.path, [size for size in field.shape if size != 1]


def channel_axes(logged: Field, wanted: Field) -> tuple[int, int] | None:
    """From where to where the channels have to move, if an image differs from the wanted one in that alone."""
    if logged.layout in ("none", "HW") or wanted.counts or _outline(logged) == _outline(wanted):
        return None
    *frames, first, middle, last = logged.shape
    if logged.layout.endswith("CHW"):
        return (-3, -1) if wanted.shape == (*frames, middle, last, first) else None
    return (-1, -3) if wanted.shape == (*frames, last, first, middle) else None


def require_same_observations(
    first: ObservationSpec, second: ObservationSpec, names: tuple[str, str]
) -> None:
    """They may differ by axes of length 1, and in dtype as long as that does not change the scaling."""
    same = list(map(_outline, first.fields)) == list(map(_outline, second.fields)) and all(
        (one.dtype == "uint8") == (other.dtype == "uint8") or one.counts or other.counts
        for one, other in zip(first.fields, second.fields, strict=True)
    )
    if not same:
        cure = ""
        if any(map(channel_axes, first.fields, second.fields)):
            cure = " A log's images are put in the env's order if the run that learns from it names the env."
        elif {field.path for field in first.fields} < {field.path for field in second.fields}:
            cure = " An env's other keys can be left out with env.ignore_keys."
        raise InputError(f"{names[0]} has {first.describe()}, but {names[1]} has {second.describe()}.{cure}")


def as_trained(spec: ObservationSpec, trained: ObservationSpec) -> ObservationSpec:
    """With the scales, one-hot codes and image layouts that a policy's weights were trained under."""
    known = {field.path: field for field in trained.fields}
    pairs = [(field, known.get(field.path, field)) for field in spec.fields]
    fields = tuple(replace(own, high=old.high, counts=old.counts, starts=old.starts) for own, old in pairs)
    return ObservationSpec(fields, spec.features or trained.features).read_as(trained)


def require_known_values(trained: ObservationSpec, env: ObservationSpec, name: str) -> None:
    """`as_trained` is right only if the policy has a code for every value, and scales what it scaled."""
    for old, new in zip(trained.fields, env.fields, strict=True):
        if old.counts:
            ends = [np.add(field.starts, field.counts) for field in (new, old)]
            fits = bool(
                new.counts and np.all(np.greater_equal(new.starts, old.starts) & (ends[0] <= ends[1]))
            )
        else:
            fits = (old.dtype == "uint8") == (new.dtype == "uint8")
        if not fits:
            raise InputError(
                f"{name} takes {old.name} as {_values(old)}, but the env gives {_values(new)}. "
                "Give the env the space that the policy was trained on, or train that again with this env."
            )


def _values(field: Field) -> str:
    if field.counts:
        return f"one of {listing(field.counts)} values from {listing(field.starts)}"
    return f"{field.dtype} numbers"


def require_same_task(first: TaskSpec, second: TaskSpec, names: tuple[str, str]) -> None:
    require_same_observations(first.observation, second.observation, names)
    if replace(first.action, labels=()) != replace(second.action, labels=()):
        actions = [describe_actions(task.action) for task in (first, second)]
        cure = " A run that learns from a log takes the env's bounds if it names the env."
        cure *= bool(first.action.low and second.action.low and first.action.dtype is None)
        if first.observation.features and first.action.discrete and second.action.discrete:
            cure = " A run on a table has only the log's actions, unless it names the env or dataset.action_count."
        raise InputError(f"{names[0]} has {actions[0]}, but {names[1]} has {actions[1]}.{cure}")


def acting_within(policy: ActionSpec, env: ActionSpec, warn: Callable[[str], None]) -> ActionSpec:
    """The env's action, but the policy's if that is a log's range inside it, since weights depend on bounds."""
    if not (policy.low and env.low and policy.dtype is None and same_elements(policy.shape, env.shape)):
        return env
    own, allowed = np.array([policy.low, policy.high]), np.array([env.low, env.high])
    if not within(own, allowed):
        return env
    if not within(allowed, own):
        warn(
            f"The policy acts only in {bounds_text(*own)}, which its log spanned, and the env takes "
            f"{bounds_text(*allowed)}. If the log's actions were normalized, train again with the env named "
            "and dataset.actions_normalized=true."
        )
    return policy


def within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Both are [lows, highs]."""
    slack = ROUNDING * np.nan_to_num(outer[1] - outer[0], posinf=1) + 1e-6 * np.abs(
        np.nan_to_num(outer, posinf=0, neginf=0)
    )
    return bool(((inner[0] >= outer[0] - slack[0]) & (inner[1] <= outer[1] + slack[1])).all())


def describe_actions(action: ActionSpec) -> str:
    if not action.discrete:
        bounds = f" in {bounds_text(action.low, action.high)}" if states_bounds(action) else ""
        return f"{'continuous' if action.low else 'MultiDiscrete'} actions of shape {action.shape}{bounds}"
    if action.numbers:
        return f"the actions {listing(action.numbers)}"
    return f"{action.count} actions" + (f" from {action.start}" if action.start else "")


def presets_for(action: ActionSpec, *, online: bool) -> str:
    if action.low:
        return "sac or ppo" if online else "offline-continuous"
    return "ppo" if not action.discrete else "dqn or ppo" if online else "offline"


def require_same_encoding(dataset: Dataset, trained: TaskSpec) -> None:
    """A table is encoded as the policy's was, but one that was converted has its own columns and labels."""
    labels = dataset.action_spec.labels if dataset.action_spec else ()
    for what, own, other in (
        ("features or categories", dataset.observation_spec.features, trained.observation.features),
        ("actions", labels, trained.action.labels),
    ):
        if own and other and own != other:
            raise InputError(
                f"{dataset.name} was converted from a table with other {what} than the policy was trained on. "
                "Give that table itself."
            )


def dataset_observations(dataset: Dataset, wanted: ObservationSpec | None, name: str) -> ObservationSpec:
    """The dataset's spec, in the form of the env or the policy that `name` stands for, if there is one."""
    own = dataset.observation_spec
    if wanted is None:
        return own
    logged = {field.path: field for field in own.fields}
    if all(field.path in logged for field in wanted.fields):  # the log's other keys are left out
        pairs = [(logged[field.path], field) for field in wanted.fields]
        fields = (
            replace(one, shape=other.shape) if channel_axes(one, other) else one for one, other in pairs
        )
        own = replace(own, fields=tuple(fields))
    require_same_observations(own, wanted, (dataset.name, name))
    return ObservationSpec(tuple(map(_widest, own.fields, wanted.fields)), own.features or wanted.features)


def conformed(block: EpisodeBlock, own: ObservationSpec, spec: ObservationSpec) -> EpisodeBlock:
    """Episodes with observations of the dataset's `own` spec, in the form that `dataset_observations` gave."""
    leaves = {field.path: (field, leaf) for field, leaf in zip(own.fields, block.observations, strict=True)}
    observations = []
    for wanted in spec.fields:
        field, leaf = leaves[wanted.path]
        if axes := channel_axes(field, wanted):
            leaf = np.moveaxis(leaf, *axes)
        if field != wanted:
            leaf = checked_observations(
                leaf.reshape(len(leaf), *wanted.shape), wanted, block, nullable=bool(own.features)
            )
        observations.append(leaf)
    return replace(block, observations=tuple(observations))


def _widest(logged: Field, wanted: Field) -> Field:
    """A log of floats is never rounded to fit an env's integers."""
    rounds = np.dtype(logged.dtype).kind == "f" and np.dtype(wanted.dtype).kind != "f"
    return replace(logged, shape=wanted.shape, stored_layout=wanted.stored_layout) if rounds else wanted


def dataset_actions(
    dataset: Dataset, taken: Mapping[int, int], wanted: ActionSpec, name: str, labels_given: bool
) -> ActionSpec:
    """`taken` has the actions of all shards."""
    stated, lowest, highest = dataset.action_spec, min(taken), max(taken)
    if stated and stated.labels and not (wanted.labels or labels_given):
        raise InputError(
            f"{dataset.name} has text actions, and {name} has numbered ones. List the texts in its order in "
            "dataset.action_labels."
        )
    inside = wanted.discrete and wanted.includes(np.array(list(taken))).all()
    if not inside or (stated and _numbering(stated) != _numbering(wanted)):
        own = describe_actions(stated) if stated else f"actions from {lowest} to {highest}"
        raise InputError(f"{dataset.name} has {own}, but {name} has {describe_actions(wanted)}.")
    return stated if stated and stated.labels else wanted


def _numbering(action: ActionSpec) -> object:
    return action.count, action.start, action.numbers
