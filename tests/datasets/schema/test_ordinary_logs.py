"""Logs of real envs, written the usual ways, are read as they are. None of the tests of their values objects."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

from hvd_rl import open_dataset

ENVS = {
    "CartPole-v1": 40,
    "MountainCar-v0": 30,
    "Acrobot-v1": 25,
    "Pendulum-v1": 30,
    "FrozenLake-v1": 20,
    "CliffWalking-v1": 25,
    "Blackjack-v1": 20,
}


def play(name, episodes, exploration, seed):
    """Returns the arrays of a policy that follows a random rule, but for a share of random actions."""
    env = gym.make(name, max_episode_steps=ENVS[name])
    generator = np.random.default_rng(seed)
    env.action_space.seed(seed)
    size = np.size(env.observation_space.sample())
    weights = generator.normal(size=(getattr(env.action_space, "n", 1), size))
    rows = []
    for episode in range(episodes):
        observation, _ = env.reset(seed=1000 * seed + episode)
        for step in itertools.count():
            scores = weights @ np.sin(np.ravel(observation))
            action = scores.argmax() if len(scores) > 1 else np.tanh(scores)
            if generator.random() < exploration:
                action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append(
                (episode, step, np.ravel(observation), action, reward, np.ravel(after), terminated, truncated)
            )
            observation = after
            if terminated or truncated:
                break
    names = ["episode", "step", "obs", "action", "reward", "next_obs", "terminated", "truncated"]
    return {name: np.array(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVS)
def test_an_ordinary_log_is_read_without_a_word(tmp_path, name):
    for seed, (episodes, exploration) in enumerate(itertools.product([1, 4, 12, 60], [0, 0.1, 1])):
        arrays = play(name, episodes, exploration, seed)
        for left_out in ([], ["next_obs"], ["next_obs", "step"], ["next_obs", "step", "episode"]):
            log = {key: values for key, values in arrays.items() if key not in left_out}
            kept = arrays["terminated"] | ~arrays["truncated"] | ("next_obs" in log)
            np.savez(tmp_path / "log.npz", **log)
            for source in (log, tmp_path / "log.npz"):
                dataset = open_dataset(source)
                blocks = list(dataset.blocks())
                rewards = np.concatenate([block.rewards for block in blocks])
                np.testing.assert_allclose(rewards, arrays["reward"][kept], rtol=1e-6)
                assert sum(block.terminated.sum() for block in blocks) == arrays["terminated"].sum()
                assert blocks[0].observations[0].shape[1] == arrays["obs"].shape[1]
                assert not dataset.warnings
