"""Envs whose pictures are known. Actors load this file by its path."""

from typing import ClassVar

import gymnasium as gym
import numpy as np

COLOURS = np.uint8([[250, 10, 10], [10, 250, 10], [10, 10, 250], [200, 200, 0]])


class Lamp(gym.Env):
    """Shows each of the colours once. Only action 1 is legal."""

    observation_space = gym.spaces.Box(0, 255, (9, 11, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.tile(COLOURS[0], (9, 11, 1)), {"action_mask": [0, 1, 0]}

    def step(self, action):
        assert action == 1
        self.time += 1
        return np.tile(COLOURS[self.time], (9, 11, 1)), 1.0, self.time == 3, False, {"action_mask": [0, 1, 0]}


class DrawnLamp(Lamp):
    """Draws the opposite colours, though it takes no `render_mode`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}

    def render(self):
        return np.tile(255 - COLOURS[self.time], (321, 333, 1))
