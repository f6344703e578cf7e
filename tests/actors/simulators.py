"""Envs that are easy to misread. Actors load this file by its path."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Planes(gym.Env):
    """Images of any shape, filled with the number of the step, from 1."""

    action_space = spaces.Discrete(3)

    def __init__(self, shape):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.time = 1
        return np.full(self.observation_space.shape, 1, np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full(self.observation_space.shape, self.time, np.uint8), 1.0, self.time == 5, False, {}
