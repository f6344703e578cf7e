"""Reads one rank's share of a dataset into the store's columns."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.host import cache_folder, free_memory_bytes
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.sharding.column_cache import FORMAT_VERSION, ColumnSink, DamagedCacheError, open_cache
from hvd_rl.datasets.spaces.action_range import require_supported
from hvd_rl.datasets.spaces.task_matching import conformed
from hvd_rl.specs.episodes import EpisodeBlock, rank_among_equals
from hvd_rl.specs.rows import Column, Rows, episode_rows, row_columns, step_column
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec, TaskSpec

_PER_GROUP, _PER_EPISODE = 2**0.5 - 1, (5**0.5 - 1) / 2
Report = Callable[[float], None]  # told the share that is done; it may raise to end the reading


class Shard(NamedTuple):
    """Actions are the log's own values. `quantile` places an episode in [0, 1), on each of its rows.

    `propensity` is on the row that the action led to. `load_data` removes it unless every step has one.
    """

    arrays: Rows
    on_disk: bool
    episodes: int
    with_propensities: int  # of those episodes
    actions: list[list[int]]  # each discrete one that was taken, and how often
    largest_bytes: dict[str, int]  # of each uint8 field
    masks_are_flags: bool  # the `mask` column, if there is one, came from zeros and ones
    warnings: list[str]


def own_blocks(dataset: Dataset, size: int, rank: int) -> Iterator[tuple[EpisodeBlock, np.ndarray, float]]:
    """A rank's episodes, with the quantile of each, and the share of the reading that is done.

    Ranks take whole groups in turn. The groups left over, which are all of them if there are fewer than
    ranks, are shared out by episode. Quantiles advance by irrational steps, so the episodes below any
    threshold are spread evenly over the log, whatever the number of ranks.
    """
    count = sum(part.groups for part in dataset.parts)
    whole, stop = count - count % size, 0
    for part in dataset.parts:
        first, stop = stop, stop + part.groups
        if stop <= whole and (rank - first) % size >= part.groups:
            continue
        seen = np.zeros(part.groups, int)  # a group may go on in the next block
        for block in part.blocks():
            group, number = first + block.groups, seen[block.groups] + rank_among_equals(block.groups)
            seen += np.bincount(block.groups, minlength=part.groups)
            own = np.where(group < whole, group, group + number) % size == rank
            quantiles = ((group + 0.5) * _PER_GROUP + number * _PER_EPISODE) % 1
            yield block.select(own), quantiles[own], stop / count


def load_shard(
    dataset: Dataset, spec: ObservationSpec, settings: DatasetSettings, ranks: Ranks, report: Report
) -> Shard:
    key_width = math.prod(dataset.mask_field.shape) if dataset.mask_field else 0
    width = dataset.action_spec.count if dataset.masked and dataset.action_spec else key_width
    box = dataset.action_spec if dataset.continuous else None
    task = TaskSpec(spec, box or ActionSpec(width or 1), masked=bool(width))
    columns = row_columns(task) | dict.fromkeys(("quantile", "propensity"), Column((), "float32"))
    identity = [FORMAT_VERSION, dataset.fingerprint, spec.to_json(), columns, settings.fraction]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    root = Path(settings.cache_folder or cache_folder() / "datasets")
    folder = root / f"{key}-{ranks.rank}-of-{ranks.size}"
    budget = settings.memory_budget_gb * 1e9 if settings.memory_budget_gb else free_memory_bytes() / 4
    warnings = []
    try:
        if cached := open_cache(folder, columns, report):
            return Shard(cached[0], True, **cached[1])
    except DamagedCacheError:
        warnings.append(f"The cache in {folder} is damaged, so the dataset was read again.")
    with ColumnSink(columns, int(budget / ranks.local_size), folder, ranks.local_size) as sink:
        facts = _decode(dataset, task, settings.fraction, ranks, sink, report)
        return Shard(*sink.finish(facts), **facts | {"warnings": warnings + facts["warnings"]})


def _decode(
    dataset: Dataset, task: TaskSpec, fraction: float, ranks: Ranks, sink: ColumnSink, report: Report
) -> dict[str, Any]:
    own, episodes, with_propensities, flags = dataset.observation_spec, 0, 0, True
    actions: Counter[int] = Counter()
    largest = {field.name: 0 for field in task.observation.fields if field.dtype == "uint8"}
    for block, quantiles, done in own_blocks(dataset, ranks.size, ranks.rank):
        if (used := quantiles < fraction).any():
            block = block.select(used)
            if dataset.mask_field and not dataset.masked:
                masks = block.observations[own.fields.index(dataset.mask_field)].reshape(
                    -1, task.action.count
                )
                flags &= bool(((masks == 0) | (masks == 1)).all())
                block = replace(block, masks=masks != 0)
            with reading(f"{dataset.name}: does not fit the env or the policy: from episode {block.ids[0]}"):
                rows = episode_rows(conformed(block, own, task.observation), task)
            if block.propensities is None:
                rows["propensity"] = np.zeros_like(rows["reward"])
            else:
                rows["propensity"] = step_column(block.propensities, block.lengths)
                with_propensities += len(block.ids)
            sink.append(rows | {"quantile": (quantiles[used] / fraction).repeat(block.lengths + 1)}, done)
            largest = {name: max(value, int(rows[name].max())) for name, value in largest.items()}
            if task.action.discrete:
                actions.update(block.actions[block.transition_steps].tolist())
                require_supported(dataset.name, len(actions))
            episodes += len(block.ids)
        report(done)
    return {
        "episodes": episodes,
        "with_propensities": with_propensities,
        "actions": list(map(list, actions.items())),
        "largest_bytes": largest,
        "masks_are_flags": flags,
        "warnings": list(dataset.warnings),
    }
