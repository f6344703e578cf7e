"""Arrays that were saved episode by episode give the same transitions as flat ones."""

import h5py
import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.schema.played import played, transitions_in, transitions_of

STEPS = played()


def arrays_of(steps, *, with_successors=False):
    arrays = {name: steps[name].to_numpy() for name in ("action", "reward", "terminated", "truncated")}
    if with_successors:
        return arrays | {"obs": steps[["x"]].to_numpy(), "next_obs": steps[["next_x"]].to_numpy()}
    episodes = [[*episode.x, episode.next_x.iloc[-1]] for _, episode in steps.groupby("episode")]
    return arrays | {"obs": np.concatenate(episodes)[:, None]}


def write_groups(file, name, **options):
    with h5py.File(file, "w") as root:
        for number, episode in STEPS.groupby("episode"):
            for key, array in arrays_of(episode, **options).items():
                root[f"{name}{number}/{key}"] = array
            root[f"{name}{number}/seed"] = number
    return file


def test_a_file_for_each_episode_may_have_its_final_observation(tmp_path):
    for number, episode in STEPS.groupby("episode"):
        np.savez(tmp_path / f"episode_{number}.npz", **arrays_of(episode))
    assert transitions_in(tmp_path) == transitions_of(STEPS)


def test_so_may_each_episode_of_one_file(tmp_path):
    np.savez(tmp_path / "log.npz", **arrays_of(STEPS))
    assert transitions_in(tmp_path / "log.npz") == transitions_of(STEPS)


def test_in_one_stream_the_observation_after_a_time_limit_is_no_successor(tmp_path):
    stream = np.append(STEPS.x, 0.5)[:, None]
    np.savez(tmp_path / "log.npz", **arrays_of(STEPS) | {"obs": stream})
    assert transitions_in(tmp_path / "log.npz") == transitions_of(STEPS[~STEPS.truncated])


@pytest.mark.parametrize("name", ["data/demo_", "episode_", ""])
@pytest.mark.parametrize("with_successors", [True, False])
def test_an_hdf5_group_for_each_episode_is_read_in_the_order_of_the_numbers(tmp_path, name, with_successors):
    file = write_groups(tmp_path / "log.hdf5", name, with_successors=with_successors)
    assert transitions_in(file) == transitions_of(STEPS)
    assert [step.reward for step in open_dataset(file).transitions()] == pytest.approx(list(STEPS.reward))


def test_a_group_that_lacks_an_array_is_named(tmp_path):
    file = write_groups(tmp_path / "log.hdf5", "data/demo_")
    with h5py.File(file, "a") as root:
        del root["data/demo_7/terminated"]
    with pytest.raises(InputError, match="has no `data/demo_7/terminated`"):
        open_dataset(file)


def test_groups_whose_arrays_differ_in_length_are_refused_though_the_sums_agree(tmp_path):
    file = write_groups(tmp_path / "log.hdf5", "data/demo_", with_successors=True)
    with h5py.File(file, "a") as root:
        for name, change in [("data/demo_2/reward", 1), ("data/demo_9/reward", -1)]:
            root[name] = np.zeros(len(root.pop(name)) + change)
    with pytest.raises(InputError, match="`data/demo_2/reward` has"):
        open_dataset(file)
