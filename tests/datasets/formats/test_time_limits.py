"""Formats whose one flag marks terminations and time limits alike."""

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.formats.test_rllib import batch, rows
from tests.datasets.formats.test_sb3 import buffer_with
from tests.datasets.writers import npy, write_gzip, write_hdf5, write_lines


def flags_of(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)


def sb3(folder, lengths):
    buffer = buffer_with(np.zeros(sum(lengths)), -1, 1)
    buffer.dones = np.append(flags_of(lengths), 0)[:, None]
    buffer.saved(folder)


def rllib(folder, lengths):
    write_lines(folder / "log.json", [batch(rows(number, length)) for number, length in enumerate(lengths)])


def d3rlpy_1(folder, lengths):
    steps = np.arange(sum(lengths))
    arrays = {"observations": steps * 1.0, "actions": steps % 2, "rewards": steps * 1.0}
    arrays |= dict.fromkeys(["terminals", "episode_terminals"], flags_of(lengths))
    write_hdf5(folder / "log.h5", arrays | {"discrete_action": True, "version": "1.0"})


def d3rlpy_2(folder, lengths):
    arrays = {"num_episodes": len(lengths)}
    for number, length in enumerate(lengths):
        steps = np.arange(length)
        episode = {
            "observations": steps * 1.0,
            "actions": steps % 2,
            "rewards": steps * 1.0,
            "terminated": True,
        }
        arrays |= {f"{key}_{number}": value for key, value in episode.items()}
    write_hdf5(folder / "log.h5", arrays)


def dopamine(folder, lengths):
    added = sum(lengths)
    slots = np.arange(added + 2)
    arrays = {
        "$store$_observation": slots[:, None] * 1.0,
        "$store$_action": slots % 2,
        "$store$_reward": slots * 1.0,
        "$store$_terminal": np.append(flags_of(lengths), [0, 0]),
        "add_count": added,
        "invalid_range": [added - 1, added],
    }
    for name, array in arrays.items():
        write_gzip(folder / f"{name}_ckpt.0.gz", npy(array))


def terminations(path, **options):
    return sum(episode.terminated for episode in open_dataset(path, **options).episodes())


WRITERS = [sb3, rllib, d3rlpy_1, d3rlpy_2, dopamine]


@pytest.mark.parametrize("write", WRITERS)
def test_ends_that_pile_up_at_one_length_need_their_meaning_stated(tmp_path, write):
    write(tmp_path, [10, 4, 10, 10, 7, 10, 10, 10])
    with pytest.raises(InputError, match="time_limit_steps=10"):
        terminations(tmp_path)
    assert terminations(tmp_path, time_limit_steps=10) == 2
    assert terminations(tmp_path, episode_end="terminated") == 8


@pytest.mark.parametrize("write", WRITERS)
def test_ends_at_varied_lengths_are_terminations(tmp_path, write):
    write(tmp_path, [10, 4, 12, 9, 7])
    assert terminations(tmp_path) == 5
