"""Datasets with known contents, written by the real writer."""

import gymnasium as gym
import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.datasets.formats.rlds.writer import write_rlds
from hvd_rl.envs.space_reading import action_spec, observation_spec
from hvd_rl.replay.offline_data import load_data
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import TaskSpec


def loaded(path, wanted=None, **settings):
    """What a job of one rank holds of this dataset, for an env whose task is `wanted`."""
    settings = DatasetSettings(path=str(path), **settings)
    return load_data(settings, Coordinator(Ranks()), Console(), wanted, "the env")


def write_log(out, env, episodes, choose=None, seed=0):
    """`choose(observation, episode, generator)` is random by default. Returns the episodes' scores."""
    generator, played = np.random.default_rng(seed), []
    task = TaskSpec(observation_spec(env.observation_space), action_spec(env.action_space))
    choose = choose or (lambda *_: int(generator.integers(task.action.count)) + task.action.start)
    for number in range(episodes):
        seen, actions, rewards, ends = [np.array(env.reset(seed=seed + number)[0])], [], [], [False]
        while not any(ends):
            actions.append(choose(seen[-1], number, generator))
            observation, reward, *ends, _ = env.step(actions[-1])
            seen.append(np.array(observation))
            rewards.append(reward)
        arrays = (np.stack(seen),), np.array(actions), np.array(rewards, np.float32)
        played.append(Episode(number, *arrays, bool(ends[0]), not ends[0]))
    write_rlds(out, played, task)
    return [float(episode.rewards.sum()) for episode in played]


def write_cartpole_log(out, episodes, epsilons=(1.0,)):
    """A hand-made controller that balances for the full 500 steps, with each episode's share of random actions."""

    def choose(observation, episode, generator):
        if generator.random() < epsilons[episode % len(epsilons)]:
            return int(generator.integers(2))
        return int(observation @ [0.1, 0.3, 3.0, 1.0] > 0)

    return write_log(out, gym.make("CartPole-v1"), episodes, choose)
