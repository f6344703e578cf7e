"""Arrays that were saved episode by episode give the same transitions as flat ones."""

import gymnasium as gym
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


@pytest.mark.parametrize("form", ["attribute", "scalar", "npz"])
def test_an_episode_may_say_once_how_it_ended(tmp_path, form):
    with h5py.File(tmp_path / "log.h5", "w") as root:
        for number, episode in STEPS.groupby("episode"):
            arrays = arrays_of(episode)
            ends = {key: arrays.pop(key)[-1] for key in ("terminated", "truncated")}
            np.savez(tmp_path / f"{number}.npz", **arrays, **ends)
            group = root.create_group(f"episode_{number}")
            group.update(arrays)
            (group.attrs if form == "attribute" else group).update(ends)
    log = sorted(tmp_path.glob("*.npz")) if form == "npz" else tmp_path / "log.h5"
    assert transitions_in(log) == transitions_of(STEPS)


def vector_rollout():
    """Returns the arrays [steps, envs] of four CartPoles, and which rows are steps rather than resets."""
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync", max_episode_steps=30)
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    rows = []
    for _ in range(250):
        actions = envs.action_space.sample()
        after, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append((observations, actions, rewards, after, terminated, truncated))
        observations = after
    names = ("obs", "actions", "rewards", "next_obs", "terminations", "truncations")
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays, arrays["rewards"] != 0


@pytest.mark.parametrize("left_out", ["", "next_obs"])
def test_a_vector_envs_rollout_is_read_env_by_env(tmp_path, left_out):
    arrays, is_step = vector_rollout()
    np.savez(tmp_path / "log.npz", **{key: array for key, array in arrays.items() if key != left_out})
    is_step[-1] &= arrays["terminations"][-1] | (not left_out)
    steps = list(open_dataset(tmp_path / "log.npz").transitions())
    for field, key in [
        ("observation", "obs"),
        ("next_observation", "next_obs"),
        ("terminated", "terminations"),
    ]:
        expected = arrays[key].swapaxes(0, 1)[is_step.T]
        assert np.array_equal([getattr(step, field) for step in steps], expected)


def test_arrays_of_envs_by_steps_are_not_taken_for_steps_by_envs(tmp_path):
    arrays, _ = vector_rollout()
    np.savez(tmp_path / "log.npz", **{key: array.swapaxes(0, 1) for key, array in arrays.items()})
    with pytest.raises(InputError, match=r"\[4, 250\], and the observations do not show"):
        open_dataset(tmp_path / "log.npz")
