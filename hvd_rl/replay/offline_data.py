"""Loads a dataset across the job's ranks."""

import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_with
from hvd_rl.datasets.schema.novelties import Novelties
from hvd_rl.datasets.sharding.shards import SHARD_COLUMNS, Shard, ShardSummary, load_shard
from hvd_rl.datasets.spaces.reconcile import (
    DatasetFacts,
    EnvFacts,
    Measurements,
    PolicyFacts,
    plan_reading,
    reconcile,
)
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, Rows
from hvd_rl.specs.spaces import ObservationSpec, TaskSpec

_COPY_ROWS = 4096


@dataclass
class OfflineData:
    """This rank's shard of a loaded dataset."""

    dataset: Dataset
    task: TaskSpec  # of the log's rows
    shard: Shard
    episodes: int  # in all shards
    loading_seconds: float

    @property
    def rows(self) -> int:
        """The number of rows in the shard, without its first, which is blank."""
        return len(self.shard.arrays["kind"]) - 1

    @property
    def dates(self) -> np.ndarray | None:
        """Seconds since 1970 of the step that led to each row, and for an episode's first row of its first step."""
        table = self.dataset.table
        if table is None or table.dates is None:
            return None
        return table.dates[self.shard.arrays["table_row"]]

    def buffer(self, frame_stack: int, chosen: np.ndarray | bool = True) -> ReplayBuffer:
        """Returns a replay buffer over the shard, in which only the `chosen` rows are steps."""
        arrays = {name: array for name, array in self.shard.arrays.items() if name not in SHARD_COLUMNS}
        arrays["kind"] = np.where(chosen, arrays["kind"], NO_STEP).astype(np.uint8)
        arrays["action"] = self._buffer_actions(self.shard.arrays)
        return ReplayBuffer.over(arrays, frame_stack, self.task.action.count)

    def copy_into(self, buffer: ReplayBuffer, stream: int) -> None:
        """Appends the shard's rows to a stream of an online job's replay buffer."""
        for start in range(1, self.rows + 1, _COPY_ROWS):
            rows = {name: array[start : start + _COPY_ROWS] for name, array in self.shard.arrays.items()}
            rows = {name: column for name, column in rows.items() if name not in SHARD_COLUMNS}
            rows["action"] = self._buffer_actions(rows)
            rows.setdefault("mask", np.ones((len(rows["kind"]), self.task.action.count), bool))
            buffer.append(np.full(len(rows["kind"]), stream), rows)

    def settle_masks(self) -> int:
        """Drops masks that the task does not use, or else makes them allow every action that the log took.

        Returns the number of actions that they forbade. A loss on an action that cannot be taken has no bound.
        """
        arrays = self.shard.arrays
        masks = arrays.pop("mask", None)
        if masks is None or not self.task.masked:
            return 0
        steps = np.flatnonzero(arrays["kind"])
        taken = self.task.action.mask_places(self._buffer_actions(arrays))
        forbidden = steps[~masks[steps[:, None] - 1, taken[steps]].all(axis=1)]
        if len(forbidden):
            masks = masks.copy()
            masks[forbidden[:, None] - 1, taken[forbidden]] = True
        arrays["mask"] = masks
        return len(forbidden)

    def _buffer_actions(self, rows: Rows) -> np.ndarray:
        """Returns the rows' actions as a replay buffer holds them.

        A shard has the log's own numbers of Discrete actions, whose range is known only once all ranks have read.
        """
        spec = self.task.action
        actions = spec.stored_values(rows["action"]) if spec.discrete else np.array(rows["action"])
        actions[rows["kind"] == NO_STEP] = 0
        return actions


def load_data(
    settings: DatasetSettings,
    coordinator: Coordinator,
    console: Console,
    wanted: TaskSpec | None,
    name: str,
    encoding: TaskSpec | None = None,
    *,
    masks: bool = True,
    novelties: Novelties = Novelties.NONE,
) -> OfflineData:
    """Loads a dataset outside training, in the form of `wanted`, the task of the env or policy called `name`.

    For a policy, give its task as `encoding` too, so that a table gets the policy's features and labels.
    Without `masks`, every action counts as legal whatever the log says.
    """
    env = EnvFacts(wanted, name) if wanted and wanted != encoding else None
    policy = PolicyFacts(weights_task=encoding, name=name, novelties=novelties)
    _, data = load_and_reconcile(settings, coordinator, console, env, policy, obey_masks=masks)
    return data


def load_and_reconcile(
    settings: DatasetSettings,
    coordinator: Coordinator,
    console: Console,
    env: EnvFacts | None,
    policy: PolicyFacts,
    *,
    obey_masks: bool,
) -> tuple[TaskSpec, OfflineData]:
    """Returns the job's task and this rank's share of the dataset. All ranks have to call it together."""
    began = time.monotonic()
    encoding = policy.encoding
    if not encoding and env and (env.task.action.parts or env.task.action.counts):
        encoding = env.task  # A table's columns cannot show which of them are choices.
    dataset = coordinator.run_in_background(
        lambda: open_with(settings.paths, settings, task=encoding, novelties=policy.novelties)
    )
    policy = policy.grown_to(dataset.observation_spec, dataset.action_spec) if dataset.table else policy
    stated = _stated_facts(dataset, settings, obey_masks)
    plan = coordinator.run_here(lambda: plan_reading(env, stated, policy))
    for warning in plan.warnings:
        console.warn(warning)

    dataset = replace(dataset, action_spec=plan.logged_action)
    shard = _read_shard(dataset, plan.observation, settings, coordinator, console)
    summaries = [ShardSummary(**summary) for summary in coordinator.ranks.gather(shard.summary._asdict())]
    for summary in summaries:
        for warning in summary.warnings:
            console.warn(warning)
    episodes = sum(summary.episodes for summary in summaries)
    if not episodes:
        coordinator.run_here(lambda: _refuse_empty(dataset, settings.fraction))
    _drop_incomplete_propensities(dataset, shard, summaries, console)

    measured = _measurements(dataset, shard, summaries, coordinator)
    reconciled = coordinator.run_here(lambda: reconcile(env, replace(stated, measured=measured), policy))
    for warning in reconciled.warnings:
        console.warn(warning)
    if conversion := reconciled.box_conversion:
        coordinator.run_here(lambda: conversion.apply(shard.arrays))  # one rank alone may run out of memory

    assert reconciled.log_task is not None
    data = OfflineData(dataset, reconciled.log_task, shard, episodes, loading_seconds=0)
    forbidden = sum(coordinator.ranks.gather(data.settle_masks()))
    if forbidden:
        coordinator.run_here(lambda: _report_forbidden_actions(dataset, forbidden, settings, console))
    data.loading_seconds = time.monotonic() - began
    return reconciled.task, data


def _stated_facts(dataset: Dataset, settings: DatasetSettings, obey_masks: bool) -> DatasetFacts:
    return DatasetFacts(
        name=dataset.name,
        observation=dataset.observation_spec,
        action=dataset.action_spec,
        format=dataset.format,
        masked=dataset.masked,
        actions_normalized=dataset.actions_normalized,
        allowed_column=dataset.allowed_column,
        row_order=dataset.row_order,
        obey_masks=obey_masks,
        labels_given=bool(settings.action_labels),
        clip_actions=settings.clip_actions,
        continuous_actions=settings.continuous_actions,
        strict=settings.strict,
    )


def _read_shard(
    dataset: Dataset,
    spec: ObservationSpec,
    settings: DatasetSettings,
    coordinator: Coordinator,
    console: Console,
) -> Shard:
    with console.task("reading the dataset") as show:

        def report(progress: float) -> None:
            if coordinator.cancel.is_set():
                raise InterruptedError
            coordinator.heartbeat()
            show(progress)

        return coordinator.run_in_background(
            lambda: load_shard(dataset, spec, settings, coordinator.ranks, report), supervised=False
        )


def _report_forbidden_actions(
    dataset: Dataset, steps: int, settings: DatasetSettings, console: Console
) -> None:
    text = (
        f"{dataset.name}: {steps:,} steps took an action that their mask rules out. A step's mask has to be that of "
        "the observation from which it acted, with 1 for a legal action."
    )
    if settings.strict:
        raise InputError(f"{text} To do without masks, set env.action_mask=false.")
    console.warn(f"{text} Those actions count as legal there.")


def _refuse_empty(dataset: Dataset, fraction: float) -> None:
    next(dataset.episodes())  # raises, with the reasons, if the log itself is empty
    raise InputError(f"dataset.fraction: {fraction:g} of {dataset.name} is less than an episode.")


def _drop_incomplete_propensities(
    dataset: Dataset, shard: Shard, summaries: list[ShardSummary], console: Console
) -> None:
    """Removes the shard's propensities unless every episode of the job has them."""
    episodes = sum(summary.episodes for summary in summaries)
    lacking = episodes - sum(summary.with_propensities for summary in summaries)
    if lacking:
        del shard.arrays["propensity"]
    if 0 < lacking < episodes:
        console.warn(
            f"{dataset.name}: {lacking:,} of {episodes:,} episodes lack the behaviour policy's action probabilities, "
            "so those of the others are not used."
        )


def _measurements(
    dataset: Dataset, shard: Shard, summaries: list[ShardSummary], coordinator: Coordinator
) -> Measurements:
    """Returns what the shards of all ranks show together."""
    counts: dict[float, int] = Counter()
    largest_bytes: dict[str, int] = {}
    for summary in summaries:
        for action, count in summary.actions:
            counts[action] += int(count)
        for name, largest in summary.largest_bytes.items():
            largest_bytes[name] = max(largest, largest_bytes.get(name, 0))
    action_extent = None
    if dataset.box:
        extent = joint_extent(coordinator.ranks.gather(shard_extent(shard.arrays)))
        action_extent = extent[:, -dataset.box.count :]
    return Measurements(
        action_counts={} if dataset.continuous else {int(action): count for action, count in counts.items()},
        level_counts=counts if dataset.continuous else {},
        action_extent=action_extent,
        largest_bytes=largest_bytes,
        mask_width=shard.arrays["mask"].shape[1] if "mask" in shard.arrays else 0,
        masks_are_flags=all(summary.masks_are_flags for summary in summaries),
    )


def shard_extent(rows: Rows) -> dict[str, list[float]]:
    """Returns the least and the greatest value of each element of a shard's Box actions."""
    is_step = (rows["kind"] != NO_STEP)[:, None]
    return {
        "least": rows["action"].min(axis=0, initial=np.inf, where=is_step).tolist(),
        "greatest": rows["action"].max(axis=0, initial=-np.inf, where=is_step).tolist(),
    }


def joint_extent(extents: list[dict[str, list[float]]]) -> np.ndarray:
    """Returns the least and the greatest values of several shards, as [2, elements]."""
    least = np.min([extent["least"] for extent in extents], axis=0)
    greatest = np.max([extent["greatest"] for extent in extents], axis=0)
    return np.array([least, greatest])
