"""Which episodes a rank gets."""

import time

import numpy as np
import pytest

from hvd_rl import open_dataset
from hvd_rl.datasets.dataset import Dataset, Part
from hvd_rl.datasets.sharding.shards import blocks_of_rank
from hvd_rl.datasets.summary import summarize
from hvd_rl.specs.episodes import Episode, EpisodeBlock


def files_of(sizes):
    """Returns a dataset of files that cannot seek, with these numbers of episodes."""
    parts = []
    for ids in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        episodes = [
            Episode(number, (np.zeros(2),), np.zeros(1), np.zeros(1), True) for number in ids.tolist()
        ]
        parts.append([EpisodeBlock.of(episode) for episode in episodes])
    return Dataset("", None, None, [Part(part.__iter__) for part in parts], "", [])


def flat_log(file, rows, length):
    steps = np.arange(rows)
    ends = {"terminals": steps % length == length - 1, "timeouts": steps < 0}
    np.savez(file, observations=steps * 1.0, actions=steps % 2, rewards=steps, **ends)
    return file


def dealt(dataset, ranks, rank):
    """Returns the id and the quantile of each of the rank's episodes."""
    blocks = blocks_of_rank(dataset, ranks, rank)
    return [pair for block, quantiles, _ in blocks for pair in zip(block.ids, quantiles, strict=True)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("sizes", [[1] * 11, [7], [1, 30], [3, 0, 4, 2, 9, 1, 1]])
def test_shards_are_disjoint_and_complete_and_quantiles_do_not_depend_on_them(ranks, sizes):
    shards = [dealt(files_of(sizes), ranks, rank) for rank in range(ranks)]
    assert sorted(pair for shard in shards for pair in shard) == dealt(files_of(sizes), 1, 0)
    assert all(shards)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_fraction_is_spread_over_the_whole_log(size):
    chosen = [name for name, quantile in dealt(files_of([size] * (3000 // size)), 1, 0) if quantile < 0.1]
    assert np.bincount(np.array(chosen) // 300).tolist() == pytest.approx([30] * 10, abs=5)


def test_episodes_that_are_read_as_one_block_still_go_to_the_ranks_in_turn(tmp_path):
    dataset = open_dataset(flat_log(tmp_path / "log.npz", 16, 2))
    names, quantiles = zip(*dealt(dataset, 3, 1), strict=True)
    assert (len(dataset.parts), names) == (1, (1, 4, 7))
    assert quantiles == pytest.approx([0.62132, 0.86396, 0.10660], abs=1e-5)  # (n + 1/2)(sqrt 2 - 1) mod 1


def test_200_000_one_step_episodes_are_read_without_work_for_each(tmp_path):
    file = flat_log(tmp_path / "log.npz", 200_000, 1)
    began = time.process_time()
    dataset = open_dataset(file)
    assert sum(len(block.ids) for block, _, _ in blocks_of_rank(dataset, 2, 1)) == 100_000
    assert summarize(dataset, dataset.blocks())["episodes"] == 200_000
    assert time.process_time() - began < 2  # one by one takes over 20 s
