"""Loads a dataset across the job's ranks, and holds episodes out for validation."""

import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_with
from hvd_rl.datasets.sharding.shards import Shard, load_shard
from hvd_rl.datasets.spaces.action_bounds import extent, fit_actions
from hvd_rl.datasets.spaces.action_range import require_supported, unstated_actions
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.task_matching import (
    as_trained,
    dataset_actions,
    dataset_observations,
    require_same_encoding,
)
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, Rows
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

# Bytes that stay below this are counts or flags, which dividing by 255 would leave too small to learn from.
_SMALL_BYTES = 64
_COPY_ROWS = 4096


@dataclass
class OfflineData:
    dataset: Dataset
    task: TaskSpec
    shard: Shard
    episodes: int  # in all shards
    loading_seconds: float

    def buffer(self, frame_stack: int, quantiles: tuple[float, float] = (0, 2)) -> ReplayBuffer:
        """The episodes whose quantile is in this half-open range."""
        arrays = dict(self.shard.arrays)
        arrays.pop("propensity", None)
        quantile = arrays.pop("quantile")
        inside = (quantile >= quantiles[0]) & (quantile < quantiles[1])
        arrays["kind"] = np.where(inside, arrays["kind"], NO_STEP).astype(np.uint8)
        arrays["action"] = self._stored_actions(self.shard.arrays)
        return ReplayBuffer.over(arrays, frame_stack, self.task.action.count)

    def _stored_actions(self, rows: Rows) -> np.ndarray:
        """A shard holds the log's own values, since their range is known only once all ranks have read."""
        actions = self.task.action.stored_values(rows["action"])
        actions[rows["kind"] == NO_STEP] = 0
        return actions

    def settle_masks(self) -> int:
        """Drops masks that the task does not use. Returns the number of logged actions that they forbade."""
        arrays = self.shard.arrays
        masks = arrays.pop("mask", None)
        if masks is None or not self.task.masked:
            return 0
        # A loss on an action that cannot be taken has no bound.
        steps, actions = np.flatnonzero(arrays["kind"]), self._stored_actions(arrays)
        forbidden = steps[~masks[steps - 1, actions[steps]]]
        if len(forbidden):
            masks = masks.copy()
            masks[forbidden - 1, actions[forbidden]] = True
        arrays["mask"] = masks
        return len(forbidden)

    def split(
        self, frame_stack: int, held_out: float, coordinator: Coordinator
    ) -> tuple[ReplayBuffer, ReplayBuffer | None]:
        """For training and for validation. A log too small to spare an episode is all for training."""
        if self.episodes * held_out >= 1:
            stores = self.buffer(frame_stack, (0, 1 - held_out)), self.buffer(frame_stack, (1 - held_out, 2))
            stores[1].arrays["quantile"] = self.shard.arrays["quantile"]  # orders them at any rank count
            if np.sum(coordinator.ranks.gather([len(buffer) for buffer in stores]), axis=0).all():
                return stores
        return self.buffer(frame_stack), None

    @property
    def rows(self) -> int:
        return len(self.shard.arrays["kind"]) - 1

    def copy_into(self, buffer: ReplayBuffer, stream: int) -> None:
        """Fills a stream of an online replay."""
        for start in range(1, self.rows + 1, _COPY_ROWS):
            rows = {name: array[start : start + _COPY_ROWS] for name, array in self.shard.arrays.items()}
            rows.pop("propensity", None)
            rows["action"] = self._stored_actions(rows)
            rows.setdefault("mask", np.ones((len(rows["kind"]), self.task.action.count), bool))
            buffer.append(np.full(len(rows["kind"]), stream), rows)


def load_data(
    settings: DatasetSettings,
    coordinator: Coordinator,
    console: Console,
    wanted: TaskSpec | None,
    name: str,
    encoding: TaskSpec | None = None,
    *,
    masks: bool = True,
) -> OfflineData:
    """`wanted` is the task of the env or the policy called `name`; `encoding` is a trained policy's.

    Without `masks`, every action counts as legal whatever the log says.
    """
    began = time.monotonic()
    dataset = coordinator.together(lambda: open_with(settings.paths, settings, task=encoding))
    if wanted and wanted.action.low and wanted.action.count == 1 and not dataset.action_spec:
        dataset = replace(dataset, action_spec=box_action(wanted.action.shape))
        console.warn(
            f"{dataset.name}: its actions are whole numbers. They are taken as amounts, not as choices, since "
            f"{name} has continuous actions."
        )

    def settle_observations() -> ObservationSpec:
        spec = dataset_observations(dataset, wanted.observation if wanted else None, name)
        if encoding:
            require_same_encoding(dataset, encoding)
        return as_trained(spec, encoding.observation) if encoding else spec

    spec = coordinator.each(settle_observations)
    if unused := {field.name for field in dataset.observation_spec.fields} - {f.name for f in spec.fields}:
        console.warn(
            f"{dataset.name}: {', '.join(sorted(unused))} is left out, since {name} does not have it."
        )
    with console.task("reading the dataset") as show:

        def report(done: float) -> None:
            if coordinator.cancel.is_set():
                raise InterruptedError
            coordinator.heartbeat()
            show(done)

        shard = coordinator.together(
            lambda: load_shard(dataset, spec, settings, coordinator.ranks, report), supervised=False
        )
    shards = [Shard({}, False, *facts) for facts in coordinator.ranks.gather(list(shard[2:]))]
    for warning in dict.fromkeys(warning for other in shards for warning in other.warnings):
        console.warn(warning)
    episodes = sum(other.episodes for other in shards)
    if without := episodes - sum(other.with_propensities for other in shards):
        del shard.arrays["propensity"]
        if without < episodes:
            console.warn(
                f"{dataset.name}: {without:,} of {episodes:,} episodes lack the logger's action probabilities, "
                "so those of the others are not used."
            )
    taken: Counter[int] = Counter()
    for other in shards:
        taken.update({action: count for action, count in other.actions})
    flags = masks and "mask" in shard.arrays and all(other.masks_are_flags for other in shards)
    mask_width = shard.arrays["mask"].shape[1] if flags else 0

    extents = coordinator.ranks.gather(extent(shard.arrays)) if dataset.continuous else []

    def settle_actions() -> ActionSpec:
        if not episodes:
            next(dataset.episodes())  # raises, with the reasons, if the log itself is empty
            raise InputError(
                f"dataset.fraction: {settings.fraction:g} of {dataset.name} is less than an episode."
            )
        if dataset.continuous:
            fit = fit_actions(dataset, extents, wanted.action if wanted else None, name, settings)
            for text in fit.warnings:
                console.warn(text)
            fit.apply(shard.arrays)
            return fit.action
        if wanted:
            # Masks that are not obeyed do not fix the number of actions either.
            by_masks = (
                dataset.masked and not masks and not (dataset.action_spec and dataset.action_spec.labels)
            )
            action = dataset_actions(
                replace(dataset, action_spec=None) if by_masks else dataset,
                taken,
                wanted.action,
                name,
                bool(settings.action_labels),
            )
        elif dataset.action_spec:
            action = dataset.action_spec
        elif 0 <= min(taken) <= max(taken) < mask_width:
            action = ActionSpec(mask_width)
        else:
            action = unstated_actions(dataset.name, taken, console.warn, table=dataset.format == "table")
        require_supported(dataset.name, action.count)
        return action

    action = coordinator.each(settle_actions)
    for field in spec.fields if wanted else ():
        if (largest := _largest(field, shards)) > field.high:
            console.warn(f"{dataset.name}: {field.name} reaches {largest}, but only {field.high} in {name}.")
    if not wanted:
        spec = replace(spec, fields=tuple(_scaled(field, _largest(field, shards)) for field in spec.fields))
    task = TaskSpec(spec, action, masked=mask_width == action.count, allowed_column=dataset.allowed_column)
    data = OfflineData(dataset, task, shard, episodes, 0)
    if masks and "mask" in shard.arrays and not task.masked:
        console.warn(
            f"{dataset.name}: observation/action_mask is not {action.count} values, each 0 or 1, so it is an "
            "ordinary feature and rules out no action."
        )
    if forbidden := sum(coordinator.ranks.gather(data.settle_masks())):
        console.warn(
            f"{dataset.name}: {forbidden:,} steps took an action that their mask rules out, and it counts as "
            "legal there. A step's mask has to be that of the observation from which it acted."
        )
    data.loading_seconds = time.monotonic() - began
    return data


def _largest(field: Field, shards: list[Shard]) -> int:
    return max(shard.largest_bytes.get(field.name, 0) for shard in shards)


def _scaled(field: Field, largest: int) -> Field:
    """Few logs say how large their bytes can be, so with no env or policy to say it the data decides."""
    return replace(field, high=largest) if field.high == 255 and 0 < largest < _SMALL_BYTES else field
