"""Reads one rank's share of a dataset into the replay buffer's columns."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.host import free_memory_bytes
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.sharding.column_cache import (
    FORMAT_VERSION,
    ColumnSink,
    DamagedCacheError,
    ReportProgress,
    open_cache,
)
from hvd_rl.datasets.spaces.action_range import MOST_LEVELS, require_supported
from hvd_rl.datasets.spaces.conversion import convert_observations
from hvd_rl.specs.episodes import EpisodeBlock, rank_among_equals
from hvd_rl.specs.rows import Column, Rows, episode_rows, row_columns, step_column
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec, TaskSpec

# The irrational steps by which quantiles advance, from group to group and within a group.
_QUANTILE_PER_GROUP = 2**0.5 - 1
_QUANTILE_PER_EPISODE = (5**0.5 - 1) / 2

SHARD_COLUMNS = {
    "quantile": Column((), "float32"),
    "propensity": Column((), "float32"),
    "id_hash": Column((), "uint32"),
    "table_row": Column((), "int32"),
}


class ShardSummary(NamedTuple):
    """What was counted while a shard was read. A cache stores it as JSON, under these names."""

    episodes: int
    with_propensities: int  # how many of those episodes have them
    # [action, how often it was taken], for each discrete action, or for some values of a Box of one element
    actions: list[list[float]]
    largest_bytes: dict[str, int]  # of each uint8 field
    masks_are_flags: bool  # the `mask` column, if there is one, came from zeros and ones
    warnings: list[str]


class Shard(NamedTuple):
    """One rank's rows, with `SHARD_COLUMNS`, which a replay buffer lacks. Discrete actions are the log's own numbers.

    `quantile` places an episode in [0, 1), and `id_hash` stands for its id, on each of its rows. `propensity` and
    a table's `table_row` are on the row that the action led to, and an episode's first row repeats the latter.
    Loading removes `propensity` unless every step has one.
    """

    arrays: Rows
    on_disk: bool
    summary: ShardSummary


class RankBlock(NamedTuple):
    """Those episodes of a block that belong to one rank."""

    episodes: EpisodeBlock
    quantiles: np.ndarray  # one for each episode
    progress: float  # the share of the dataset that has been read, at most


def blocks_of_rank(dataset: Dataset, rank_count: int, rank: int) -> Iterator[RankBlock]:
    """Yields a rank's episodes.

    Ranks take whole groups in turn. The groups left over, which are all of them if there are fewer than
    ranks, are shared out by episode. Quantiles advance by irrational steps, so the episodes below any
    threshold are spread evenly over the log, whatever the number of ranks.
    """
    group_count = sum(part.groups for part in dataset.parts)
    first_left_over = group_count - group_count % rank_count
    next_group = 0
    for part in dataset.parts:
        first_group = next_group
        next_group += part.groups
        has_turn = (rank - first_group) % rank_count < part.groups
        if not has_turn and next_group <= first_left_over:
            continue
        episodes_seen = np.zeros(part.groups, int)  # by group, since a group may go on in the next block
        for block in part.blocks():
            group = first_group + block.groups
            place_in_group = episodes_seen[block.groups] + rank_among_equals(block.groups)
            episodes_seen += np.bincount(block.groups, minlength=part.groups)
            turn = np.where(group < first_left_over, group, group + place_in_group)
            chosen = turn % rank_count == rank
            quantiles = ((group + 0.5) * _QUANTILE_PER_GROUP + place_in_group * _QUANTILE_PER_EPISODE) % 1
            yield RankBlock(block.select(chosen), quantiles[chosen], next_group / group_count)


def load_shard(
    dataset: Dataset, spec: ObservationSpec, settings: DatasetSettings, ranks: Ranks, report: ReportProgress
) -> Shard:
    """Returns this rank's shard, with observations in the form of `spec`, from the cache if it is there."""
    task = _task_of_rows(dataset, spec)
    columns = row_columns(task) | SHARD_COLUMNS
    if dataset.table is None:
        del columns["table_row"]
    identity = [
        FORMAT_VERSION,
        os.getuid(),
        dataset.fingerprint,
        settings.strict,
        spec.to_json(),
        columns,
        settings.fraction,
    ]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    root = Path(settings.cache_folder or cache_folder() / "datasets")
    folder = root / f"{key}-{ranks.rank}-of-{ranks.size}"

    cache_warnings = []
    try:
        if cache := open_cache(folder, columns, report):
            return Shard(cache.arrays, on_disk=True, summary=ShardSummary(**cache.summary))
    except DamagedCacheError:
        cache_warnings.append(f"The cache in {folder} is damaged, so the dataset was read again.")

    host_budget = settings.memory_budget_gb * 1e9 if settings.memory_budget_gb else free_memory_bytes() / 4
    with ColumnSink(columns, int(host_budget / ranks.local_size), folder, ranks.local_size) as sink:
        summary = _decode(dataset, task, settings.fraction, ranks, sink, report)
        arrays = sink.finish(summary._asdict())
        return Shard(arrays, sink.on_disk, summary._replace(warnings=cache_warnings + summary.warnings))


def _task_of_rows(dataset: Dataset, spec: ObservationSpec) -> TaskSpec:
    """Returns a task that has the shard's columns. The number of discrete actions may not be known yet."""
    if dataset.masked and dataset.action_spec:
        mask_width = dataset.action_spec.count
    elif dataset.mask_field:
        mask_width = math.prod(dataset.mask_field.shape)
    else:
        mask_width = 0
    action = dataset.action_spec
    if action is None or action.discrete:
        action = ActionSpec(mask_width or 1)
    return TaskSpec(spec, action, masked=bool(mask_width) and mask_width == action.count)


def _decode(
    dataset: Dataset, task: TaskSpec, fraction: float, ranks: Ranks, sink: ColumnSink, report: ReportProgress
) -> ShardSummary:
    """Appends this rank's episodes to the sink, as rows. Only those with a quantile below `fraction` are used."""
    episodes = 0
    with_propensities = 0
    masks_are_flags = True
    action_counts: Counter[float] = Counter()
    largest_bytes = {field.name: 0 for field in task.observation.fields if field.dtype == "uint8"}
    for block, quantiles, progress in blocks_of_rank(dataset, ranks.size, ranks.rank):
        used = quantiles < fraction
        if used.any():
            block = block.select(used)
            if task.masked and dataset.mask_field and not dataset.masked:
                position = dataset.observation_spec.fields.index(dataset.mask_field)
                masks = block.observations[position].reshape(-1, task.action.count)
                masks_are_flags &= bool(((masks == 0) | (masks == 1)).all())
                block = replace(block, masks=masks != 0)
            rows = _rows_of(block, dataset, task)
            rows["quantile"] = (quantiles[used] / fraction).repeat(block.lengths + 1)
            sink.append(rows, progress)

            episodes += len(block.ids)
            if block.propensities is not None:
                with_propensities += len(block.ids)
            for name in largest_bytes:
                largest_bytes[name] = max(largest_bytes[name], int(rows[name].max()))
            if task.action.discrete:
                action_counts.update(block.actions[block.transition_steps].tolist())
                require_supported(dataset.name, len(action_counts))
            elif task.action.continuous and task.action.count == 1 and len(action_counts) <= MOST_LEVELS:
                values, counts = np.unique(block.actions[block.transition_steps], return_counts=True)
                action_counts.update(
                    dict(zip(values[: MOST_LEVELS + 1].tolist(), counts.tolist(), strict=False))
                )
        report(progress)
    return ShardSummary(
        episodes=episodes,
        with_propensities=with_propensities,
        actions=[[action, count] for action, count in action_counts.items()],
        largest_bytes=largest_bytes,
        masks_are_flags=masks_are_flags,
        warnings=list(dataset.warnings),
    )


def _rows_of(block: EpisodeBlock, dataset: Dataset, task: TaskSpec) -> Rows:
    with reading(f"{dataset.name}: does not fit the env or the policy: from episode {block.ids[0]}"):
        rows = episode_rows(convert_observations(block, dataset.observation_spec, task.observation), task)
    if block.propensities is None:
        rows["propensity"] = np.zeros_like(rows["reward"])
    else:
        rows["propensity"] = step_column(block.propensities, block.lengths)
    id_hashes = [xxhash.xxh32_intdigest(str(episode_id).encode()) for episode_id in block.ids.tolist()]
    rows["id_hash"] = np.array(id_hashes, np.uint32).repeat(block.lengths + 1)
    if block.table_rows is not None:
        first_steps = block.lengths.cumsum() - block.lengths
        rows["table_row"] = np.insert(block.table_rows, first_steps, block.table_rows[first_steps])
    return rows
