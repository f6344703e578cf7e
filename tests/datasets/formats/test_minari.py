"""The masks in a Minari dataset's infos, and its float64 observations."""

import json

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import steps_of
from tests.datasets.writers import write_hdf5

MASKS = [[1, 0], [0, 1], [1, 1]]


def write_episodes(folder, masks_by_episode, observations=lambda number: [0.0, 1, 2]):
    spaces = {
        "observation_space": {"type": "Box", "shape": [], "dtype": "float64"},
        "action_space": {"type": "Discrete", "n": 2},
    }
    (folder / "metadata.json").write_text(json.dumps({key: json.dumps(spaces[key]) for key in spaces}))
    arrays = {}
    for number, masks in enumerate(masks_by_episode):
        episode = {"observations": observations(number), "actions": [0, 1], "rewards": [1.0, 2]}
        episode |= {"terminations": [False, True], "truncations": [False, False]}
        if masks is not None:
            episode["infos/action_mask"] = masks
        arrays |= {f"episode_{number}/{key}": value for key, value in episode.items()}
    write_hdf5(folder / "main_data.hdf5", arrays)
    return folder


@pytest.mark.parametrize("masks", [[MASKS[1:]], [np.ones((3, 5))], [MASKS, None], [None, MASKS]])
def test_masks_that_do_not_fit_every_observation_are_refused_unless_ignored(tmp_path, masks):
    with pytest.raises(InputError, match=r"each of its 3 observations.*columns.ignore=\[action_mask\]"):
        steps_of(write_episodes(tmp_path, masks))
    assert len(steps_of(tmp_path, columns={"ignore": "action_mask"})) == 2 * len(masks)


def test_a_mask_with_an_extra_axis_is_obeyed(tmp_path):
    (episode,) = open_dataset(write_episodes(tmp_path, [np.array(MASKS)[:, None]])).episodes()
    assert episode.masks.tolist() == MASKS


def test_variation_that_float32_loses_is_refused(tmp_path):
    positions = np.random.default_rng(0).uniform(-0.2, 0.2, (100, 3))
    with pytest.raises(InputError, match="Subtract 5412345"):
        open_dataset(write_episodes(tmp_path, [None] * 100, lambda number: 5_412_345 + positions[number]))
    assert len(steps_of(write_episodes(tmp_path, [None] * 100, lambda number: positions[number]))) == 200
