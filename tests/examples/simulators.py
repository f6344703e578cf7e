"""Users' simulators, each with one habit that `check-env` has to notice. Actors load this file by its path."""

import fcntl
import random
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dice(gym.Env):
    """Ten rolls an episode, from the generator that `source` names."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, source="own", sleep=0.0, reset_sleep=0.0):
        self.sleep, self.reset_sleep = sleep, reset_sleep
        self.roll = {
            "own": lambda: self.np_random.random(),
            "python": random.random,
            "numpy": np.random.random,
            "system": random.SystemRandom().random,
            "none": lambda: 0.5,
        }[source]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.reset_sleep:
            time.sleep(self.reset_sleep)
        self.rolls = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        self.rolls += 1
        info = {"profit": np.float32(3), "label": "text", "minor": sys.version_info.minor}
        return np.array([self.roll()], np.float32), 1.0, False, self.rolls == 10, info


class Overflowing(Dice):
    """The tank's second level is 7 at the last step of each episode. The float64 `edge` is on its bound."""

    observation_space = spaces.Dict(
        {"tank": spaces.Box(0, 5, (2,), np.float32), "edge": spaces.Box(0.7, 0.8, (1,), np.float32)}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"tank": np.zeros(2), "edge": np.array([0.8])}, {}

    def step(self, action):
        roll, *rest = super().step(action)
        return {"tank": np.array([roll[0], 7 * (self.rolls == 10)]), "edge": np.array([0.8])}, *rest


class OldGym(Dice):
    def step(self, action):
        return super().step(action)[:4]


class Locking(Dice):
    """Holds a lock for as long as it lives, as a simulator holds a port."""

    def __init__(self, folder, env_index, shared):
        super().__init__()
        self.lock = Path(folder, "lock" if shared else f"lock{env_index}").open("w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Sized(Dice):
    def __init__(self, actions):
        super().__init__()
        self.action_space = spaces.Discrete(actions)
