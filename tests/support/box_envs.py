"""Envs with Box actions whose best policy is known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOW = np.array([[10.0], [-0.03]])
HIGH = np.array([[14.0], [-0.01]])
BEST = np.array([[[13.0], [-0.025]], [[11.0], [-0.017]]])  # in each room
RADIUS = (HIGH - LOW) / 2


class TwoKnobs(gym.Env):
    """Two rooms in turn. Each pays `unit` times 1 less the squared distance from `BEST`, counted in radii."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(LOW, HIGH, dtype=np.float64)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        self.room = 0
        return self.seen(), {}

    def seen(self):
        return self.room

    def step(self, action):
        assert action in self.action_space, action
        reward = 1 - np.sum(((action - BEST[self.room]) / RADIUS) ** 2)
        terminated = self.room == 1
        self.room = 1
        return self.seen(), self.unit * float(reward), terminated, False, {}


class PicturedKnobs(TwoKnobs):
    """Only the picture tells the rooms apart."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (6, 6, 1), np.uint8), level=spaces.Box(0, 1, (2,))
    )

    def seen(self):
        picture = np.zeros((6, 6, 1), np.uint8)
        picture[3 * self.room :][:3] = 255
        return {"picture": picture, "level": np.ones(2, np.float32)}


class OpenKnobs(TwoKnobs):
    """The first knob has no upper bound, and the second has none at all."""

    action_space = spaces.Box(np.array([[10], [-np.inf]]), np.inf, dtype=np.float64)


class LargeOpenKnobs(OpenKnobs):
    """The second knob is counted in hundredths, so its best settings are -2.5 and -1.7."""

    def step(self, action):
        return super().step(action * [[1], [0.01]])


class NearlyOpenKnobs(OpenKnobs):
    """With the largest float for infinity, as many envs have it."""

    def __init__(self, dtype):
        super().__init__()
        self.action_space = spaces.Box(-np.finfo(dtype).max, np.finfo(dtype).max, (2, 1), np.dtype(dtype))
