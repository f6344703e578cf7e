"""A log of Pendulum-v1 from a controller that swings the pendulum up and holds it, and never explores."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np


def expert(observation: np.ndarray) -> np.ndarray:
    cosine, sine, speed = observation
    if cosine > 0.8:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    else:
        lacking_energy = 15 * (1 - cosine) - speed**2 / 2
        torque = lacking_energy * speed
    return np.float32([np.clip(torque, -2, 2)])


def play(policy: Callable[[np.ndarray], np.ndarray], seeds: range) -> dict[str, np.ndarray]:
    """Returns the steps of one episode for each seed, as arrays."""
    env = gym.make("Pendulum-v1")
    steps = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        truncated = False
        while not truncated:
            action = policy(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, following, terminated, truncated))
            observation = following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def score(policy: Callable[[np.ndarray], np.ndarray], episodes: int = 50) -> float:
    return float(play(policy, range(10_000, 10_000 + episodes))["rewards"].sum() / episodes)
