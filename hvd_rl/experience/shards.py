"""Reads one rank's share of a dataset into the store's columns."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.host import cache_folder, free_memory_bytes
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.experience.column_cache import FORMAT_VERSION, ColumnSink, open_cache
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import Column, Rows, episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec, TaskSpec

_PER_PART, _PER_EPISODE = 2**0.5 - 1, (5**0.5 - 1) / 2
Report = Callable[[float], None]  # told the share that is done; it may raise to end the reading


class Shard(NamedTuple):
    """Actions are the log's own values. `lot` is an episode's fixed place in [0, 1), on each of its rows."""

    arrays: Rows
    on_disk: bool
    episodes: int
    lowest_action: int | None
    highest_action: int | None
    warnings: list[str]


def own_episodes(dataset: Dataset, size: int, rank: int) -> Iterator[tuple[Episode, float, float]]:
    """A rank's episodes, each with its lot and the share of the reading that is done.

    Ranks take whole parts in turn. The parts left over, which are all of them if there are fewer than
    ranks, are read by every rank and shared out by episode. Lots advance by irrational steps, so the
    episodes below any threshold are spread evenly over the log, whatever the number of ranks.
    """
    count = len(dataset.parts)
    whole = count - count % size
    with tf.device("/CPU:0"):
        dealt = (
            tf.data.Dataset.range(whole).shard(size, rank).concatenate(tf.data.Dataset.range(whole, count))
        )
        parts = [part for batch in dealt.batch(1 << 16).as_numpy_iterator() for part in batch.tolist()]
    for done, part in enumerate(parts, 1):
        for number, episode in enumerate(dataset.parts[part]()):
            if part < whole or (part + number) % size == rank:
                yield episode, ((part + 0.5) * _PER_PART + number * _PER_EPISODE) % 1, done / len(parts)


def load_shard(
    dataset: Dataset, spec: ObservationSpec, settings: DatasetSettings, ranks: Ranks, report: Report
) -> Shard:
    task = TaskSpec(spec, ActionSpec(dataset.action_spec.count if dataset.action_spec else 1), dataset.masked)
    columns = row_columns(task) | {"lot": Column((), "float32")}
    identity = [FORMAT_VERSION, dataset.fingerprint, dataset.file_stamp, columns, settings.fraction]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    root = Path(settings.cache_folder or cache_folder() / "datasets")
    folder = root / f"{key}-{ranks.rank}-of-{ranks.size}"
    budget = settings.memory_budget_gb * 1e9 if settings.memory_budget_gb else free_memory_bytes() / 4
    if cached := open_cache(folder, columns):
        return Shard(cached[0], True, **cached[1])
    with ColumnSink(columns, int(budget / ranks.local_size), folder, ranks.local_size) as sink:
        facts = _decode(dataset, task, settings.fraction, ranks, sink, report)
        return Shard(*sink.finish(facts), **facts)


def _decode(
    dataset: Dataset, task: TaskSpec, fraction: float, ranks: Ranks, sink: ColumnSink, report: Report
) -> dict[str, Any]:
    episodes, actions = 0, set()
    for episode, lot, done in own_episodes(dataset, ranks.size, ranks.rank):
        if lot < fraction:
            rows = episode_rows(episode, task)
            sink.append(rows | {"lot": np.full(len(rows["kind"]), lot / fraction, np.float32)}, done)
            taken = episode.actions[episode.lead :]
            actions |= {int(taken.min()), int(taken.max())}
            episodes += 1
        report(done)
    limits = {"lowest_action": min(actions, default=None), "highest_action": max(actions, default=None)}
    return {"episodes": episodes, "warnings": list(dataset.warnings), **limits}
