"""Loads a dataset across the job's ranks, and holds episodes out for validation."""

import time
from dataclasses import dataclass

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_with
from hvd_rl.errors import InputError
from hvd_rl.experience.shards import Shard, load_shard
from hvd_rl.experience.store import Store
from hvd_rl.experience.task_matching import dataset_actions, dataset_observations
from hvd_rl.specs.rows import NO_STEP, Rows
from hvd_rl.specs.spaces import TaskSpec

_MAX_ACTIONS = 65_536
_COPY_ROWS = 4096


@dataclass
class OfflineData:
    dataset: Dataset
    task: TaskSpec
    shard: Shard
    episodes: int  # in all shards
    loading_seconds: float

    def store(self, frame_stack: int, quantiles: tuple[float, float] = (0, 2)) -> Store:
        """The episodes whose quantile is in this half-open range."""
        arrays = dict(self.shard.arrays)
        quantile = arrays.pop("quantile")
        inside = (quantile >= quantiles[0]) & (quantile < quantiles[1])
        arrays["kind"] = np.where(inside, arrays["kind"], NO_STEP).astype(np.uint8)
        arrays["action"] = self._stored_actions(self.shard.arrays)
        return Store.over(arrays, frame_stack, self.task.action.count)

    def _stored_actions(self, rows: Rows) -> np.ndarray:
        """A shard holds the log's own values, since their range is known only once all ranks have read."""
        actions = self.task.action.stored_values(rows["action"])
        actions[rows["kind"] == NO_STEP] = 0
        return actions

    def split(
        self, frame_stack: int, held_out: float, coordinator: Coordinator
    ) -> tuple[Store, Store | None]:
        """For training and for validation. A log too small to spare an episode is all for training."""
        if self.episodes * held_out >= 1:
            stores = self.store(frame_stack, (0, 1 - held_out)), self.store(frame_stack, (1 - held_out, 2))
            if np.sum(coordinator.ranks.gather([len(store) for store in stores]), axis=0).all():
                return stores
        return self.store(frame_stack), None

    @property
    def rows(self) -> int:
        return len(self.shard.arrays["kind"]) - 1

    def copy_into(self, store: Store, stream: int) -> None:
        """Fills a stream of an online replay."""
        for start in range(1, self.rows + 1, _COPY_ROWS):
            rows = {name: array[start : start + _COPY_ROWS] for name, array in self.shard.arrays.items()}
            rows["action"] = self._stored_actions(rows)
            rows.setdefault("mask", np.ones((len(rows["kind"]), self.task.action.count), bool))
            store.append(np.full(len(rows["kind"]), stream), rows)


def load_data(
    settings: DatasetSettings,
    coordinator: Coordinator,
    console: Console,
    wanted: TaskSpec | None,
    name: str,
    encoding: TaskSpec | None = None,
) -> OfflineData:
    """`wanted` is the task of the env or the policy called `name`; `encoding` fixes a table's features."""
    began = time.monotonic()
    dataset = coordinator.together(lambda: open_with(settings.paths, settings, task=encoding))
    spec = coordinator.each(
        lambda: dataset_observations(dataset, wanted.observation if wanted else None, name)
    )
    with console.task("reading the dataset") as show:

        def report(done: float) -> None:
            if coordinator.cancel.is_set():
                raise InterruptedError
            coordinator.beat()
            show(done)

        shard = coordinator.together(
            lambda: load_shard(dataset, spec, settings, coordinator.ranks, report), supervised=False
        )
    shards = coordinator.ranks.gather(
        [shard.episodes, shard.lowest_action, shard.highest_action, shard.warnings]
    )
    for warning in dict.fromkeys(warning for *_, warnings in shards for warning in warnings):
        console.warn(warning)
    filled = [facts for facts in shards if facts[0]]

    def settle() -> TaskSpec:
        if not filled:
            next(dataset.episodes())  # raises, with the reasons, if the log itself is empty
            raise InputError(
                f"dataset.fraction: {settings.fraction:g} of {dataset.name} is less than an episode."
            )
        logged = min(facts[1] for facts in filled), max(facts[2] for facts in filled)
        action = dataset_actions(
            dataset, logged, wanted.action if wanted else None, name, bool(settings.action_labels)
        )
        if action.count > _MAX_ACTIONS:
            raise InputError(
                f"{dataset.name}: has {action.count:,} actions, and at most {_MAX_ACTIONS:,} are supported. "
                "If they are codes, number them from 0 or write them as text."
            )
        return TaskSpec(spec, action, dataset.masked)

    return OfflineData(
        dataset, coordinator.each(settle), shard, sum(facts[0] for facts in shards), time.monotonic() - began
    )
