"""Decides a job's task, what its policy sees and does, from an env, a dataset and a trained policy.

Any of the three may be absent. The rules, in the order in which `reconcile` applies them:

1. The env fixes the spaces, but trained weights keep the scales, codes and action range that they know.
2. A log has to fit that env, or else the trained policy. With neither, the log itself decides.
3. What the log's files leave open, such as the number of actions, comes from what was measured in its steps.

Everything here is a pure function of plain data. `replay/offline_data.py` gathers the facts of a dataset.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.spaces.action_range import (
    require_supported,
    stray_warning,
    taken_actions,
)
from hvd_rl.datasets.spaces.action_units import choices_doubt, indices_doubt, normalized_bounds, units_doubt
from hvd_rl.datasets.spaces.box_actions import (
    bounds_of,
    bounds_text,
    box_action,
    same_elements,
    with_finite_bounds,
    within,
)
from hvd_rl.datasets.spaces.conversion import BoxConversion
from hvd_rl.datasets.spaces.task_matching import (
    channel_axes,
    describe_actions,
    require_known_values,
    require_same_observations,
    require_same_task,
    same_structure,
)
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

# Bytes that stay below this are counts or flags, which dividing by 255 would leave too small to learn from.
_SMALL_BYTES = 64
_CLIP_ADVICE = "If the env clipped them, set dataset.clip_actions=true."


@dataclass(frozen=True)
class EnvFacts:
    """The env in which the policy acts."""

    task: TaskSpec
    name: str = "the env"  # for messages
    collects: bool = False  # training steps it, so its rows join a log's in one replay buffer


@dataclass(frozen=True)
class Measurements:
    """What reading a log's steps showed, over the shards of all ranks."""

    action_counts: Mapping[int, int] = field(default_factory=dict)  # how often each discrete action was taken
    # The same for a Box of one element. Past `MOST_LEVELS` different values, the counting stops.
    level_counts: Mapping[float, int] = field(default_factory=dict)
    action_extent: np.ndarray | None = None  # [2, elements]: the least and the greatest Box action
    largest_bytes: Mapping[str, int] = field(default_factory=dict)  # of each uint8 field, by its name
    mask_width: int = 0  # of the log's action masks; 0 if it has none
    masks_are_flags: bool = True  # they hold only zeros and ones


@dataclass(frozen=True)
class DatasetFacts:
    """What a log states, what the user's settings say of it, and what was measured in it."""

    name: str
    observation: ObservationSpec
    action: ActionSpec | None = None  # None if neither the files nor the settings state the actions
    format: str = ""  # as in a Dataset
    masked: bool = False  # its episodes come with masks, beside the observation
    # Whether its Box actions are in [-1, 1] for the whole range. None if neither it nor a setting says.
    actions_normalized: bool | None = None
    allowed_column: str = ""  # as in a TaskSpec
    row_order: Mapping[str, str | int] = field(default_factory=dict)  # as in a TaskSpec
    obey_masks: bool = True  # env.action_mask
    labels_given: bool = False  # dataset.action_labels is set
    clip_actions: bool = False  # dataset.clip_actions
    continuous_actions: bool = False  # dataset.continuous_actions
    strict: bool = True  # dataset.strict
    measured: Measurements | None = None  # None until the shards are read


@dataclass(frozen=True)
class PolicyFacts:
    """The policy, and the tasks that it has been trained on so far. A new policy has none."""

    weights_task: TaskSpec | None = None  # of the weights that a job starts from, plays or judges
    name: str = "agent.initial_weights"  # of those weights, for messages
    resumed_task: TaskSpec | None = None  # of the run that is resumed
    warm_started: bool = False  # the run began with initial weights, though they may no longer be at hand
    recurrent: bool = False
    only_plays: bool = False  # it is scored or recorded, and not trained further
    # It learned from normalized actions. If it never met the env, its range of [-1, 1] is not the env's units.
    learned_normalized: bool | None = None
    novelties: Novelties = Novelties.NONE  # what a log may add to `weights_task`

    def grown_to(self, observation: ObservationSpec, action: ActionSpec | None) -> "PolicyFacts":
        """Returns the facts with the categories and the labels that a table has added."""
        task = self.weights_task
        if task and Novelties.CATEGORIES in self.novelties and task.observation.features:
            task = replace(task, observation=observation)
        if task and Novelties.ACTIONS in self.novelties and task.action.labels and action:
            task = replace(task, action=action)
        return replace(self, weights_task=task)

    @property
    def encoding(self) -> TaskSpec | None:
        """The task whose features and labels a table has to be encoded with.

        A resumed run keeps the columns that it began with, even if a new run would choose others.
        """
        if self.resumed_task and self.resumed_task.observation.features:
            return self.resumed_task
        return self.weights_task


class ReadingPlan(NamedTuple):
    """What has to be known before a log's shards are read."""

    observation: ObservationSpec  # the form in which the shards hold observations
    logged_action: (
        ActionSpec | None
    )  # how to read the log's actions; None for discrete ones of no stated range
    warnings: list[str]


class Reconciled(NamedTuple):
    task: TaskSpec  # the job's
    warnings: list[str]
    log_task: TaskSpec | None = None  # of the log's rows. It is `masked` if the log's own masks are obeyed
    box_conversion: BoxConversion | None = None  # brings the log's Box actions into the task's units


class _Target(NamedTuple):
    """The task that a log has to fit, and whose it is."""

    task: TaskSpec
    name: str


def reconcile(env: EnvFacts | None, dataset: DatasetFacts | None, policy: PolicyFacts) -> Reconciled:
    """Returns the task that fits all three, or raises an InputError that says which two disagree.

    There has to be an env or a dataset. A dataset has to be `measured`, in shards read by `plan_reading`.
    """
    if dataset is None:
        assert env is not None
        warnings: list[str] = []
        return Reconciled(_env_task(env, policy, warnings, has_log=False), warnings)

    # Observations, which were settled before the shards were read.
    observation, logged_action, warnings = plan_reading(env, dataset, policy)
    target = _target(env, policy, warnings=[])
    measured = dataset.measured
    assert measured is not None

    # Actions.
    obey_masks = policy.resumed_task.masked if policy.resumed_task else dataset.obey_masks
    mask_width = measured.mask_width if obey_masks and measured.masks_are_flags else 0
    doubts: list[str] = []  # why the log may mean something else, each with the setting that decides
    box_conversion = None
    if logged_action and target:
        _require_same_structure(dataset.name, logged_action, target)
    if logged_action and logged_action.box:
        assert measured.action_extent is not None
        box_target = target and target._replace(task=replace(target.task, action=_box_of(target.task.action)))
        box_conversion = _box_conversion(
            dataset, logged_action.box, measured.action_extent, box_target, warnings
        )
        action = target.task.action if target else logged_action.with_box(box_conversion.action)
        if not policy.resumed_task:
            doubts += _box_doubts(dataset, measured, box_conversion.action, target)
    elif logged_action and logged_action.counts:
        action = target.task.action if target else logged_action
    else:
        if target and Novelties.ACTIONS in policy.novelties and not logged_action and not mask_width:
            target = _with_further_numbers(target, measured.action_counts)
        if target:
            action = _target_actions(dataset, measured.action_counts, target, obey_masks=obey_masks)
        else:
            action = logged_action or _unstated_actions(dataset, measured.action_counts, mask_width, doubts)
        require_supported(dataset.name, action.count)

    # The scale of observations that are bytes.
    if target:
        warnings += _bytes_above_scale(dataset, observation, measured, target)
    else:
        observation = _scaled_by_the_data(observation, measured)

    # Masks.
    log_is_masked = mask_width == action.count
    if obey_masks and measured.mask_width and not log_is_masked:
        doubts.append(
            f"{dataset.name}: observation/action_mask is not {action.count} values, each 0 or 1. If it is an "
            "ordinary feature, which rules out no action, set env.action_mask=false."
        )
    if doubts and dataset.strict:
        raise InputError(doubts[0])
    warnings += doubts
    log_task = TaskSpec(observation, action, masked=log_is_masked, allowed_column=dataset.allowed_column)

    # The job's task is the log's, but for what only the env or the policy knows.
    if env and env.collects and target:
        if observation.fields != target.task.observation.fields:
            raise InputError(f"{dataset.name}: holds floats, which cannot join the env's integers.")
        task = replace(log_task, masked=env.task.masked, seats=env.task.seats)
    elif obey_masks and target and target.task.masked:
        # A policy that is scored under masks has to take them wherever it is used, even if the log has none.
        task = replace(log_task, masked=True)
    else:
        task = log_task
    if policy.resumed_task:
        task = task.read_as(policy.resumed_task)
    if policy.recurrent:
        task = replace(task, row_order=dict(dataset.row_order))
    return Reconciled(task, warnings, log_task, box_conversion)


def plan_reading(env: EnvFacts | None, dataset: DatasetFacts, policy: PolicyFacts) -> ReadingPlan:
    """Returns the form in which to read a log. This first step of `reconcile` needs no measurements."""
    warnings: list[str] = []
    target = _target(env, policy, warnings)

    logged_action = dataset.action
    if target and not logged_action and target.task.action.low and target.task.action.count == 1:
        logged_action = box_action(target.task.action.shape)

    if target is None:
        return ReadingPlan(dataset.observation, logged_action, warnings)
    observation = _target_observations(dataset, target)
    if policy.encoding:
        _require_same_encoding(dataset, policy.encoding)
        observation = _as_trained(observation, policy.encoding.observation)
    logged_names = {logged.name for logged in dataset.observation.fields}
    left_out = logged_names - {kept.name for kept in observation.fields}
    if left_out:
        warnings.append(
            f"{dataset.name}: {', '.join(sorted(left_out))} is left out, since {target.name} does not have it."
        )
    return ReadingPlan(observation, logged_action, warnings)


def _target(env: EnvFacts | None, policy: PolicyFacts, warnings: list[str]) -> _Target | None:
    """Returns the task that a log has to fit, or None if the log alone decides."""
    if env:
        return _Target(_env_task(env, policy, warnings, has_log=True), env.name)
    if policy.resumed_task:
        return _Target(policy.resumed_task, "the run that is resumed")
    if policy.weights_task:
        return _Target(policy.weights_task, policy.name)
    return None


# The env and the trained policy


def _env_task(env: EnvFacts, policy: PolicyFacts, warnings: list[str], *, has_log: bool) -> TaskSpec:
    """Returns the env's task as the trained policy sees it. Raises an InputError if its weights do not fit."""
    task = env.task
    weights_task = policy.weights_task
    kept = policy.resumed_task or (weights_task if policy.only_plays else None)
    if (
        kept
        and task.action.low
        and kept.action.low
        and kept.action.shape == task.action.shape
        and kept.action.open_sides.any()
    ):
        # Its weights know no bounds, and the actors clip to those of the env.
        task = replace(task, action=kept.action)
    if weights_task and not policy.learned_normalized:
        task = replace(task, action=_acting_range(weights_task.action, task.action, warnings))
    if weights_task and not policy.resumed_task:
        require_same_task(weights_task, task, (policy.name, env.name))
        if not policy.only_plays:
            require_known_values(weights_task.observation, task.observation, policy.name)

    trained = policy.resumed_task or weights_task
    if trained is None:
        return task
    if weights_task or policy.warm_started or has_log:
        return replace(task, observation=_as_trained(task.observation, trained.observation))
    # The run took its scales and codes from the env alone. If they differ now, the env has changed.
    return task.read_as(trained)


def _acting_range(trained: ActionSpec, env: ActionSpec, warnings: list[str]) -> ActionSpec:
    """Returns the env's actions, unless the policy knows only a log's range inside them.

    The policy then keeps that range, because its weights depend on the bounds.
    """
    if trained.counts and env.counts:
        if not same_structure(trained, env):
            return env
        fits = not (trained.box and env.box) or _acting_range(trained.box, env.box, warnings) == trained.box
        return trained if fits and trained != env else env
    if trained.parts and env.parts and not same_structure(trained, env):
        return env
    is_range_of_a_log = bool(trained.low) and trained.dtype is None  # only a space has a dtype
    if not (is_range_of_a_log and env.low and same_elements(trained.shape, env.shape)):
        return env
    if not within(bounds_of(trained), bounds_of(env)):
        return env
    if not within(bounds_of(env), bounds_of(trained)):
        warnings.append(
            f"The policy acts only in {bounds_text(trained.low, trained.high)}, which its log spanned, and the "
            f"env takes {bounds_text(env.low, env.high)}. If the log's actions were normalized, train again "
            "with the env named and dataset.actions_normalized=true."
        )
    return trained


def _as_trained(spec: ObservationSpec, trained: ObservationSpec) -> ObservationSpec:
    """Returns `spec` with the scales, one-hot codes and image layouts that the weights were trained under."""
    trained_fields = {old.path: old for old in trained.fields}
    fields = []
    for new in spec.fields:
        old = trained_fields.get(new.path, new)
        fields.append(replace(new, high=old.high, counts=old.counts, starts=old.starts))
    return ObservationSpec(tuple(fields), spec.features or trained.features).read_as(trained)


# A log's observations


def _target_observations(dataset: DatasetFacts, target: _Target) -> ObservationSpec:
    """Returns the log's observations in the target's form, without the keys that the target lacks."""
    logged = dataset.observation
    wanted = target.task.observation
    logged_fields = {logged_field.path: logged_field for logged_field in logged.fields}
    if all(wanted_field.path in logged_fields for wanted_field in wanted.fields):
        kept = []
        for wanted_field in wanted.fields:
            logged_field = logged_fields[wanted_field.path]
            if channel_axes(logged_field, wanted_field):
                logged_field = replace(logged_field, shape=wanted_field.shape)
            kept.append(logged_field)
        logged = replace(logged, fields=tuple(kept))
    require_same_observations(logged, wanted, (dataset.name, target.name))
    fields = tuple(map(_without_rounding, logged.fields, wanted.fields))
    return ObservationSpec(fields, logged.features or wanted.features)


def _without_rounding(logged: Field, wanted: Field) -> Field:
    """Returns the wanted field, unless that would round a log's floats to an env's integers."""
    if np.dtype(logged.dtype).kind == "f" and np.dtype(wanted.dtype).kind != "f":
        return replace(logged, shape=wanted.shape, stored_layout=wanted.stored_layout)
    return wanted


def _require_same_encoding(dataset: DatasetFacts, trained: TaskSpec) -> None:
    """Refuses a converted table whose columns or labels differ from the policy's.

    A table itself is encoded as the policy's was, but conversion has fixed the encoding.
    """
    labels = dataset.action.labels if dataset.action else ()
    for what, logged, expected in (
        ("features or categories", dataset.observation.features, trained.observation.features),
        ("actions", labels, trained.action.labels),
    ):
        if logged and expected and logged != expected:
            raise InputError(
                f"{dataset.name} was converted from a table with other {what} than the policy was trained on. "
                "Give that table itself."
            )


def _bytes_above_scale(
    dataset: DatasetFacts, observation: ObservationSpec, measured: Measurements, target: _Target
) -> list[str]:
    """Returns a warning for each field whose logged bytes pass the value that the target scales to 1."""
    warnings = []
    for array in observation.fields:
        largest = measured.largest_bytes.get(array.name, 0)
        if largest > array.high:
            warnings.append(
                f"{dataset.name}: {array.name} reaches {largest}, but only {array.high} in {target.name}."
            )
    return warnings


def _scaled_by_the_data(observation: ObservationSpec, measured: Measurements) -> ObservationSpec:
    """Returns the spec with small bytes scaled by their largest value, which few logs state."""
    fields = []
    for array in observation.fields:
        largest = measured.largest_bytes.get(array.name, 0)
        is_small = array.high == 255 and 0 < largest < _SMALL_BYTES
        fields.append(replace(array, high=largest) if is_small else array)
    return replace(observation, fields=tuple(fields))


# A log's actions of several elements


def _require_same_structure(name: str, logged: ActionSpec, target: _Target) -> None:
    """Refuses a log whose actions have other parts or choices. A plain Box may fill a Dict of Boxes in turn."""
    wanted = target.task.action
    has_structure = logged.counts or (logged.box and wanted.counts) or (logged.parts and wanted.parts)
    if has_structure and not same_structure(logged, wanted):
        raise InputError(
            f"{name} has {describe_actions(logged)}, but {target.name} has {describe_actions(wanted)}."
        )


def _box_of(action: ActionSpec) -> ActionSpec:
    return action.box or action


# A log's discrete actions


def _target_actions(
    dataset: DatasetFacts, action_counts: Mapping[int, int], target: _Target, *, obey_masks: bool
) -> ActionSpec:
    """Returns the target's actions, with the log's labels if it has any. Refuses a log that has others."""
    stated = dataset.action
    wanted = target.task.action
    has_labels = bool(stated and stated.labels)
    if dataset.masked and not obey_masks and not has_labels:
        stated = None  # masks that are not obeyed do not fix the number of actions either
    if has_labels and not (wanted.labels or dataset.labels_given):
        raise InputError(
            f"{dataset.name} has text actions, and {target.name} has numbered ones. List the texts in its order "
            "in dataset.action_labels."
        )
    all_exist = wanted.discrete and wanted.includes(np.array(list(action_counts))).all()
    if not all_exist or (stated and not _same_numbering(stated, wanted)):
        taken = f"actions from {min(action_counts)} to {max(action_counts)}"
        logged = describe_actions(stated) if stated else taken
        raise InputError(f"{dataset.name} has {logged}, but {target.name} has {describe_actions(wanted)}.")
    return stated if stated and has_labels else wanted


def _with_further_numbers(target: _Target, action_counts: Mapping[int, int]) -> _Target:
    """Returns the target with those of a log's numbered actions that it lacks, if it has learned from a table."""
    action = target.task.action
    if not action.discrete or action.labels or not target.task.observation.features:
        return target
    if action.includes(np.array(list(action_counts))).all():
        return target
    grown = taken_actions(dict.fromkeys(map(int, action.names), 1) | dict(action_counts))
    return target._replace(task=replace(target.task, action=grown))


def _same_numbering(first: ActionSpec, second: ActionSpec) -> bool:
    return (first.count, first.start, first.numbers) == (second.count, second.start, second.numbers)


def _unstated_actions(
    dataset: DatasetFacts, action_counts: Mapping[int, int], mask_width: int, doubts: list[str]
) -> ActionSpec:
    """Returns the actions that the log's masks or steps imply, when nothing states which there are."""
    if min(action_counts) >= 0 and max(action_counts) < mask_width:
        return ActionSpec(mask_width)
    if stray := stray_warning(dataset.name, action_counts):
        doubts.append(stray)
    return taken_actions(action_counts)


# A log's Box actions


def _box_conversion(
    dataset: DatasetFacts, stated: ActionSpec, extent: np.ndarray, target: _Target | None, warnings: list[str]
) -> BoxConversion:
    """Returns the task's Box and how the log's actions get into it. Refuses actions that cannot be its own."""
    normalized = bool(dataset.actions_normalized)
    unit_range = normalized_bounds(stated.count)

    # The bounds are the target's. Without one they are the log's, and the data fills in those that it lacks.
    if target:
        action = target.task.action
        if not (action.low and same_elements(stated.shape, action.shape)):
            raise InputError(
                f"{dataset.name} has {describe_actions(stated)}, but {target.name} has {describe_actions(action)}."
            )
        owner = target.name
        from_space = action.dtype is not None  # or else the bounds are the range of an earlier log
    else:
        action = with_finite_bounds(stated, unit_range if normalized else extent)
        owner = "its space"
        from_space = stated.dtype is not None
    bounds = bounds_of(action)
    log_spans = f"{dataset.name}: its actions span {bounds_text(*extent)}"
    owner_has = f"{owner} has the bounds {bounds_text(*bounds)}"
    if normalized and not np.isfinite(bounds).all():
        raise InputError(f"dataset.actions_normalized: {owner_has}, to which [-1, 1] cannot be stretched.")

    # The logged actions have to lie inside them, unless they are to be clipped.
    outside = not within(extent, unit_range if normalized else bounds)
    in_unit_range = within(extent, unit_range)
    if outside and not dataset.clip_actions:
        if normalized:
            raise InputError(
                f"{log_spans}, but dataset.actions_normalized says that they are in [-1, 1]. {_CLIP_ADVICE}"
            )
        if from_space:
            if in_unit_range:
                advice = "If [-1, 1] stands for the whole range, set dataset.actions_normalized=true."
            elif dataset.actions_normalized is None and "RLlib" in dataset.format:
                advice = (
                    "RLlib usually logs a policy's unclipped output, with [-1, 1] for the whole range. If so, set "
                    "dataset.actions_normalized=true dataset.clip_actions=true."
                )
            else:
                advice = f"Check that the log is from this env, in its units. {_CLIP_ADVICE}"
            raise InputError(f"{log_spans}, but {owner_has}. {advice}")
        warnings.append(
            f"{log_spans}, and {owner} acts only in {bounds_text(*bounds)}, the range of its own log."
        )

    passes_bounds = outside and dataset.clip_actions
    return BoxConversion(
        action, stretch=normalized, clip=from_space or passes_bounds, drop_propensities=passes_bounds
    )


def _box_doubts(
    dataset: DatasetFacts, measured: Measurements, action: ActionSpec, target: _Target | None
) -> list[str]:
    """Returns why the logged numbers may not be amounts in the units of the task's `action`."""
    assert measured.action_extent is not None
    if dataset.actions_normalized is not None:
        return []
    from_space = action.dtype is not None
    doubts = []
    if not (dataset.continuous_actions or target or from_space):
        doubts.append(choices_doubt(measured.level_counts))
    if from_space and not dataset.action:
        doubts.append(indices_doubt(measured.level_counts, bounds_of(action)))
    if from_space:
        stated = _box_of(dataset.action) if dataset.action else box_action(action.shape)
        doubts.append(
            units_doubt(measured.action_extent, bounds_of(stated), bounds_of(action), dataset.format)
        )
    return [f"{dataset.name}: {doubt}" for doubt in doubts if doubt]
