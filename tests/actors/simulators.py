"""Envs that are easy to misread. Actors load this file by its path."""

import multiprocessing
import os
import signal
import time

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


class Tank(gym.Env):
    """Pays 10 for each of its three steps. Each step's info is `step_info`, and the last also has `last_info`."""

    observation_space = spaces.Box(0, 2000, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, last_info=None, step_info=None):
        self.last_info = last_info or {}
        self.step_info = step_info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.np_random.uniform(900, 1100)]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == 3
        info = self.step_info | (self.last_info if ended else {})
        return np.float32([1000]), 10.0, ended, False, info


def scaled_tank():
    return gym.wrappers.TransformReward(Tank(), lambda reward: reward / 10)


class Strict(Tank):
    """Checks each action against its space, as many simulators do."""

    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        return super().step(action)


class Switches(Strict):
    """Pays 1 for each switch in its right position."""

    def __init__(self):
        super().__init__(spaces.MultiBinary(3))

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, float((action == [1, 0, 1]).sum()), True, False, {}


class Maze(gym.Env):
    """Laid out like MiniGrid, with a mask and an arm. Only action 1 is legal."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 9, 9), np.uint8),
        mission=spaces.Text(20),
        action_mask=spaces.MultiBinary(3),
        arm=spaces.Tuple(
            [spaces.Text(4), spaces.Dict(angle=spaces.Discrete(4), past=spaces.Sequence(action_space))]
        ),
    )

    def reset(self, *, seed=None, options=None):
        image = np.tile(np.uint8([250, 10, 10])[:, None, None], (9, 9))
        arm = ("left", {"angle": 2, "past": ()})
        return {"image": image, "mission": "leave", "action_mask": np.int8([0, 1, 0]), "arm": arm}, {}

    def step(self, action):
        assert action == 1
        observation, _ = self.reset()
        return observation, 1.0, True, False, {}


def _idle():
    time.sleep(1000)


def _double(pipe):
    while True:
        pipe.send(2 * pipe.recv())


class Forking(Tank):
    """Each reset terminates a child at once, and leaves another running. Its step may end the process."""

    def __init__(self, crash=False):
        super().__init__()
        self.crash = crash
        self.child = None

    def reset(self, *, seed=None, options=None):
        for _ in range(2):
            if self.child:
                self.child.terminate()
                self.child.join()
                assert self.child.exitcode == -signal.SIGTERM
            self.child = multiprocessing.get_context("fork").Process(target=_idle, daemon=True)
            self.child.start()
        return super().reset(seed=seed)

    def step(self, action):
        if self.crash:
            os._exit(7)
        return super().step(action)


class Spawning(Tank):
    """A spawned child computes its reward, which is 42."""

    def __init__(self):
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe()
        context.Process(target=_double, args=(child_end,), daemon=True).start()
        child_end.close()
        self.pipe.send(21)
        self.pay = self.pipe.recv()

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, self.pay, True, False, {}
