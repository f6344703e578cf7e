"""Envs with goals."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Each action flips a bit, and each step costs 1 until the bits equal the goal (Andrychowicz et al., 2017)."""

    def __init__(self, bits=15, ends_at_goal=True, reward_scale=1):
        self.bits, self.ends_at_goal, self.reward_scale = bits, ends_at_goal, reward_scale
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits + (not ends_at_goal))  # the last does nothing

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        while (self.state == self.goal).all():
            self.state = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.state[action : action + 1] ^= 1  # in place, as envs do
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        terminated = self.ends_at_goal and reward == 0
        info = {"solved": reward == 0}
        return self._observation(), reward * self.reward_scale, terminated, self.steps == self.bits, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.any(achieved_goal != desired_goal, axis=-1).astype(np.float32)

    def _observation(self):
        return {"observation": self.state, "achieved_goal": self.state, "desired_goal": self.goal}


class Reach(gym.Env):
    """A point has 10 steps to come within 0.1 of a goal in a cube, and earns 1 when it does. Chance seldom does."""

    def __init__(self):
        box = spaces.Box(-1, 1, (3,), np.float32)
        self.observation_space = spaces.Dict({"achieved_goal": box, "desired_goal": box})
        self.action_space = spaces.Box(-0.3, 0.3, (3,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 3)).astype(np.float32)
        self.steps = 0
        return {"achieved_goal": self.point, "desired_goal": self.goal}, {}

    def step(self, action):
        self.point = np.clip(self.point + action, -1, 1)
        self.steps += 1
        reward = self.compute_reward(self.point, self.goal, {})
        observation = {"achieved_goal": self.point, "desired_goal": self.goal}
        return observation, reward, self.compute_terminated(self.point, self.goal, {}), self.steps == 10, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(self.compute_terminated(achieved_goal, desired_goal, info))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)


class Neighbourly(BitFlipping):
    """Behaves as `habit` says, most of which rule out a second env in its process."""

    made = 0
    shared_state = None

    def __init__(self, habit):
        super().__init__(bits=40)
        self.habit = habit
        Neighbourly.made += 1
        if habit == "crashes" and Neighbourly.made > 1:
            os.abort()
        if habit == "refuses" and Neighbourly.made > 1:
            raise RuntimeError("Only one simulator may run in a process.")

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        Neighbourly.shared_state = self.state
        if self.habit == "draws globally":
            self.steps = -1000 - np.random.randint(10)  # so that no episode ends in a trial
        return observation, info

    def step(self, action):
        if self.habit == "keeps its state in the class":
            self.state = Neighbourly.shared_state
        if self.habit == "waits":
            time.sleep(0.002)
        return super().step(action)
