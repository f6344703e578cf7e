"""Envs for recurrent agents. Actors load this file by its path."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Noise(gym.Env):
    """No observation or reward comes twice, and episodes of about 5 steps end in both ways."""

    observation_space = spaces.Box(-9, 9, (3,), np.float32)

    def __init__(self, actions="discrete"):
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "dials": spaces.MultiDiscrete([2, 3], start=[5, -1]),
            "box": spaces.Box(np.float32([-0.5, 1]), np.float32([0.5, 3])),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw_observation_and_info()

    def step(self, action):
        assert self._legal is None or self._legal[action + 1], "an illegal action was taken"
        observation, info = self._draw_observation_and_info()
        end_draw = self.np_random.random()
        return observation, self.np_random.normal(), end_draw < 0.1, end_draw > 0.9, info

    def _draw_observation_and_info(self):
        self._legal = None
        info = {}
        if isinstance(self.action_space, spaces.Discrete):
            self._legal = np.arange(3) != self.np_random.integers(4)
            info["action_mask"] = self._legal
        return np.float32(self.np_random.normal(size=3)), info


class Echo(gym.Env):
    """Shows -1 or 1, then nothing. The second action pays 1 less its distance from half of that."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue = self.np_random.choice([-1, 1])
        self._asked = False
        return np.float32([self._cue]), {}

    def step(self, action):
        asked = self._asked
        self._asked = True
        reward = 1 - abs(float(action[0]) - self._cue / 2) if asked else 0.0
        return np.zeros(1, np.float32), reward, asked, False, {}
