"""Envs whose actions have several parts, and whose best actions are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GAINS = np.array(
    [[0.0, 0.3, 0.1, 1.0, 0.0], [0.5, 0.0, 0.2, 0.0, 0.4]]
)  # by room, for Dials' choices in turn


class Dials(gym.Env):
    """Two rooms in a row, with two dials each. The reward adds up a gain for each dial."""

    def __init__(self, named=False):
        self.observation_space = spaces.Discrete(2)
        self.action_space = spaces.MultiDiscrete([3, 2], start=[1, -1])
        self.named = named
        if named:
            parts = [("speed", spaces.Discrete(3, start=1)), ("gear", spaces.Discrete(2, start=-1))]
            self.action_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        speed, gear = (action["speed"], action["gear"]) if self.named else action
        reward = GAINS[self.room, speed - 1] + GAINS[self.room, 4 + gear]
        self.room += 1
        return min(self.room, 1), float(reward), self.room == 2, False, {}


class LockedDials(Dials):
    """The better gear of each room is never allowed."""

    def reset(self, **keywords):
        return super().reset(**keywords)[0], self._info()

    def step(self, action):
        return *super().step(action)[:4], self._info()

    def _info(self):
        return {"action_mask": np.array([1, 1, 1, self.room > 0, self.room == 0], bool)}


# With gamma 0.5: each choice's gain, the best gain of the other dial, and in room 0 half of room 1's best, 0.9.
DIALS_Q = np.array([[1.45, 1.75, 1.55, 1.75, 0.75], [0.9, 0.4, 0.6, 0.5, 0.9]])


class Plant(gym.Env):
    """One decision. In weather w, the best has mode w + 1 if that is allowed, 100 + 200 w watts, and valve w open.

    With `masked`, mode 2 is never allowed, so mode 3 is the best in weather 1.
    """

    def __init__(self, masked=False):
        self.masked = masked
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        output = spaces.Tuple([spaces.Box(0, 400, (1,), np.float32), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict([("output", output), ("mode", spaces.Discrete(3, start=1))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weather = int(self.np_random.integers(2))
        return self._observation(), self._info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not (self.masked and action["mode"] == 2)
        watts, valves = action["output"]
        mode_gain = [[1, 0, 0], [0, 1, 0.6]][self.weather][action["mode"] - 1]
        error = abs(float(watts[0]) - 100 - 200 * self.weather) / 200
        reward = mode_gain - error + (valves == np.eye(2)[self.weather]).mean()
        return self._observation(), float(reward), True, False, self._info()

    def _observation(self):
        return np.float32([self.weather])

    def _info(self):
        return {"action_mask": {"mode": np.int8([1, 0, 1])}} if self.masked else {}


def best_in_plant(observation):
    weather = int(observation[0])
    return {"mode": 1 + 2 * weather, "output": ([100 + 200 * weather], np.eye(2)[weather])}


def plants(num_envs):
    return gym.vector.AsyncVectorEnv([lambda: Plant(masked=True)] * num_envs)


class Knobs(gym.Env):
    """One decision with two named quantities, which are best at 3 and -0.5."""

    def __init__(self):
        self.observation_space = spaces.Discrete(1)
        self.action_space = spaces.Dict(
            [("heat", spaces.Box(0, 4, (), np.float64)), ("flow", spaces.Box(-1, 1, (1,), np.float32))]
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, -float((action["heat"] / 2 - 1.5) ** 2 + (action["flow"][0] + 0.5) ** 2), True, False, {}
