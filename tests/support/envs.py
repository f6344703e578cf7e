"""Small envs whose right answers are known. Actors load this file by its path."""

import ctypes
import os
import random
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counting(gym.Env):
    """Observes (env, episode, step), all from 1, in one array that it reuses.

    `endings` has a (length, terminal) pair for each episode, and repeats.
    """

    observation_space = spaces.Box(0, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, endings, env_index):
        self.endings = endings
        self.state = np.array([env_index + 1, 0, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        episode = self.state[1] + 1 if seed is None else 1
        self.state[1:] = episode, 1
        return self.state, {}

    def step(self, action):
        assert action in (-1, 0, 1)
        env, episode, step = self.state.astype(int)
        length, terminal = self.endings[(env + episode) % len(self.endings)]
        self.state[2] += 1
        ended = step == length
        reward = float(10 * episode + step + action / 4)
        return self.state, reward, ended and terminal, ended and not terminal, {}


class Forever(gym.Env):
    """Pays `pay` for every step, and never ends by itself."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, sleep=0.0):
        self.pay = pay
        self.sleep = sleep

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        time.sleep(self.sleep)
        return np.ones(1, np.float32), self.pay, False, False, {"price": 7}


class Scheduled(Forever):
    """One step, which pays the scheduling policy of its actor, plus ten times that of its rank."""

    def step(self, action):
        pay = os.sched_getscheduler(0) + 10 * os.sched_getscheduler(os.getppid())
        return np.ones(1, np.float32), pay, True, False, {}


class TwoRooms(gym.Env):
    """Action 0 ends the episode, paying 0.5 in room 0 and 0 in room 1. Action 1 leads from room 0 to room 1,
    and from there out, paying 2. With gamma 0.5, Q is `TWO_ROOMS_Q`."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.room = 0
        return 0, {}

    def step(self, action):
        if self.room == 0 and action == 1:
            self.room = 1
            return 1, 0.0, False, False, {}
        return self.room, [[0.5, 0.0], [0.0, 2.0]][self.room][action], True, False, {}


TWO_ROOMS_Q = np.array([[0.5, 1.0], [0.0, 2.0]])


class Masked(gym.Env):
    """Action 2 pays 100 in the first state, and is illegal in the second, where action 1 pays 1."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = False
        return np.zeros(1, np.float32), {"action_mask": np.ones(3, np.int8)}

    def step(self, action):
        if self.second:
            if action == 2:
                raise AssertionError("an illegal action was taken")
            return np.ones(1, np.float32), float(action), True, False, {"action_mask": np.zeros(3, np.int8)}
        self.second = True
        jackpot = action == 2
        return np.ones(1, np.float32), 100.0 if jackpot else 0.0, jackpot, False, {"action_mask": [1, 1, 0]}


class Nested(gym.Env):
    """Every kind of space at once. The rewarded action is the `cue`, and actions start at -1."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        {
            "rest": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)]),
            "cue": spaces.Discrete(3, start=-1),
            "box": spaces.Box(-1, 1, (2, 2), np.float64),
        },
        sort_keys=False,
    )

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation, float(action == self.observation["cue"]), True, False, {}


class Dials(gym.Env):
    """Two dials, each of which pays 1 at its right setting."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.MultiDiscrete([2, 3], start=[5, -1])

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), float((action == [6, -1]).sum()), True, False, {}


class GlobalDice(Forever):
    """Ignores the seed of `reset`, as some simulators do, and writes to standard output."""

    def step(self, action):
        print('{"fatal": "not a message"}', flush=True)
        observation = np.array([random.random() / 2 + np.random.random() / 2], np.float32)
        return observation, float(observation[0]), False, False, {}


class Jittery(gym.Wrapper):
    """CartPole, whose steps take up to a millisecond at random, so that actors answer in any order."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(random.SystemRandom().random() / 1000)
        return super().step(action)


class Faulty(gym.Wrapper):
    """CartPole, whose env `victim` meets `fault` at its step `at`; only once if `once` names a file."""

    def __init__(self, fault, env_index, victim=0, at=20, once=None):
        super().__init__(gym.make("CartPole-v1"))
        self.fault = fault if env_index == victim else None
        self.at = at
        self.once = once
        self.steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        fault = self._fault_of_this_step()
        if fault == "raise":
            raise ValueError("the simulator broke")
        if fault == "segfault":
            ctypes.string_at(0)
        elif fault == "hang":
            time.sleep(1000)
        elif fault == "nan":
            observation = observation * np.nan
        elif fault == "penalty":
            reward = -1e4
        elif fault == "infinite reward":
            reward = 1e300
        return observation, reward, *rest

    def _fault_of_this_step(self):
        if not self.fault or self.steps != self.at:
            return None
        if self.once:
            if Path(self.once).exists():
                return None
            Path(self.once).touch()
        return self.fault


class Introspective(Forever):
    """Reports what its process has imported and inherited."""

    def step(self, action):
        heavy = {"tensorflow", "horovod", "keras", "pydantic"} & set(sys.modules)
        inherited = [name for name in os.environ if name.startswith("HOROVOD")]
        observation, reward, *_ = super().step(action)
        return observation, reward, True, False, {"heavy": len(heavy), "inherited": len(inherited)}


class Uneven(gym.Wrapper):
    """Env 1 takes 50 ms a step, and the others no time."""

    def __init__(self, env_index):
        super().__init__(gym.make("CartPole-v1"))
        self._seconds = 0.05 if env_index == 1 else 0.0

    def step(self, action):
        time.sleep(self._seconds)
        return super().step(action)
