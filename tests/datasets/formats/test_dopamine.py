"""Dopamine's ring buffer, with checkpoints that overlap and wrap around."""

import pickle

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, copy_of, steps_of
from tests.datasets.writers import npy, npy_header, write_gzip


def save_rings(folder, lengths, capacity, stack, saves):
    """Writes a checkpoint after each number of rows in `saves`, for episodes of these lengths.

    Step n has the frame [n] and the reward n / 2. Every other episode meets a time limit.
    """
    rows = []  # the step's number, whether it ends an episode, and whether it is terminal
    number = 0
    for episode, length in enumerate(lengths):
        rows += [(0, False, False)] * (stack - 1)
        for step in range(length):
            number += 1
            is_last = step == length - 1
            rows.append((number, is_last, is_last and episode % 2 == 0))
    for checkpoint, added in enumerate(saves):
        ring = np.full((capacity, 3), 99)
        for row in range(added):
            ring[row % capacity] = rows[row]
        numbers, is_last, is_terminal = ring.T
        arrays = {
            "$store$_observation": numbers[:, None].astype(np.uint8),
            "$store$_action": numbers.astype(np.int32) % 3,
            "$store$_reward": numbers.astype(np.float32) / 2,
            "$store$_terminal": is_terminal.astype(np.uint8),
            "add_count": np.int64(added),
            "invalid_range": np.arange(added - 1, added + stack) % capacity,
        }
        for name, array in arrays.items():
            write_gzip(folder / f"{name}_ckpt.{checkpoint}.gz", npy(array))
        ends = set(np.flatnonzero(is_last == 1))
        write_gzip(folder / f"episode_end_indices_ckpt.{checkpoint}.gz", pickle.dumps(ends))


@pytest.mark.parametrize("stack", [1, 4])
@pytest.mark.parametrize("interval", [2, 3, 5, 7])
def test_overlapping_snapshots_give_each_step_once(tmp_path, stack, interval):
    lengths = [5, 9, 1, 2, 14]
    total = sum(lengths) + len(lengths) * (stack - 1)
    save_rings(tmp_path, lengths, 12, stack, [*range(stack + 1, total, interval), total])
    terminal = {5, 15, 31}
    lost = {14, 17}  # these meet a time limit, and so have no successor
    assert sorted(steps_of(tmp_path)) == [
        ([n], n % 3, n / 2, None if n in terminal else [n + 1]) for n in range(1, 32) if n not in lost
    ]


def test_the_oldest_rows_of_a_wrapped_ring_only_fill_the_stack(tmp_path):
    save_rings(tmp_path, [20], 8, 4, [23])
    (episode,) = open_dataset(tmp_path).episodes()
    assert (episode.lead, episode.observations[0][:-1, 0].tolist()) == (3, list(range(13, 21)))


def test_a_step_limit_that_an_episode_exceeds_is_refused():
    dataset = open_dataset(
        SAMPLES / "dopamine_pong_dqnreplay" / "replay_logs" / "add_count_ckpt.0.gz", time_limit_steps=120
    )
    with pytest.raises(InputError, match="time_limit_steps is 120"):
        list(dataset.episodes())


def test_a_missing_file_and_an_oversize_header_are_named(tmp_path):
    folder = copy_of("dopamine_cartpole", tmp_path)
    write_gzip(folder / "$store$_observation_ckpt.0.gz", npy_header((10**12, 4)))
    with pytest.raises(InputError, match=r"observation_ckpt.0.gz: .* more than the file can hold"):
        open_dataset(folder)
    (folder / "add_count_ckpt.0.gz").unlink()
    with pytest.raises(InputError, match="checkpoint 0 lacks add_count"):
        open_dataset(folder)
