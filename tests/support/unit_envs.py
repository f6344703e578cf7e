"""Small tasks with a known optimum, in any units."""

import gymnasium as gym
import numpy as np


class _Gauge(gym.Env):
    """Shows a number x in [-1, 1] and the stage of the episode, each in a unit of its own."""

    def __init__(self, observation_scale=1.0, observation_shift=0.0, reward_scale=1.0):
        self._scale = observation_scale * np.array([1, 0.01])
        self._shift = observation_shift
        self.reward_scale = reward_scale
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def shown(self, x, stage):
        return ((np.stack(np.broadcast_arrays(x, stage), -1) + self._shift) * self._scale).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        self.stage = 0
        return self.shown(self.x, 0), {}


class Wait(_Gauge):
    """Action 0 takes 1 at once. Action 1 waits, and the next action takes 3 if x is positive, and loses 1 if not."""

    action_space = gym.spaces.Discrete(2)

    def step(self, action):
        if self.stage == 0 and action == 1:
            self.stage = 1
            return self.shown(self.x, 1), 0.0, False, False, {}
        reward = 1.0 if self.stage == 0 else (3.0 if self.x > 0 else -1.0)
        return self.shown(self.x, self.stage), reward * self.reward_scale, True, False, {}


class Aim(_Gauge):
    """The first action is best at x / 2 of the way from the bounds' centre to the upper one. The second step pays."""

    def __init__(self, action_scale=1.0, action_shift=0.0, **units):
        super().__init__(**units)
        self._action_scale = action_scale
        self._action_shift = action_shift
        low, high = np.float32([[action_shift - 1], [action_shift + 1]]) * np.float32(action_scale)
        self.action_space = gym.spaces.Box(low, high)

    def between_bounds(self, action):
        return np.asarray(action, float)[..., 0] / self._action_scale - self._action_shift

    def step(self, action):
        if self.stage == 1:
            return self.shown(self.x, 1), (1 - 2 * abs(self.x)) * self.reward_scale, True, False, {}
        self.x = self.between_bounds(action) - self.x / 2
        self.stage = 1
        return self.shown(self.x, 1), 0.0, False, False, {}


class Ledge(gym.Env):
    """Action 0 stops with 1. Action 1 three times in a row pays 2, and a stop on the way costs 100."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {}

    def step(self, action):
        if action == 0:
            return 0, -100.0 if self.at else 1.0, True, False, {}
        self.at += 1
        return self.at % 3, 2.0 * (self.at == 3), self.at == 3, False, {}


class Endless(gym.Env):
    """Action 1 pays `pay` and action 0 half of that, for ever. Episodes are cut after two steps."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, self.pay * (1 + int(action)) / 2, False, self.steps == 2, {}


class Growing(Wait):
    """Its x always shows as 0 and its rewards are a thousandth, until it has taken `after` steps."""

    def __init__(self, after, **units):
        super().__init__(**units)
        self._steps_left = after

    def shown(self, x, stage):
        return super().shown(x if self._steps_left <= 0 else 0, stage)

    def step(self, action):
        self._steps_left -= 1
        observation, reward, *rest = super().step(action)
        return observation, reward if self._steps_left <= 0 else reward / 1000, *rest


class Battery(gym.Env):
    """Trades a week of hours with a battery of 40 MWh and 10 MW, in watt-hours and dollars. About 25,000 is good."""

    PRICES = (
        40,
        35,
        32,
        30,
        32,
        40,
        65,
        90,
        85,
        60,
        45,
        35,
        28,
        28,
        35,
        50,
        80,
        125,
        150,
        130,
        95,
        70,
        55,
        45,
    )
    observation_space = gym.spaces.Dict(
        charge=gym.spaces.Box(0, 40e6), price=gym.spaces.Box(0, 1e-2), hour=gym.spaces.Discrete(24)
    )
    action_space = gym.spaces.Discrete(5)

    def shown(self):
        self.price = self.PRICES[self.hour % 24] * np.exp(self.drift) * 1e-6
        return {
            "charge": np.float32([self.charge]),
            "price": np.float32([self.price]),
            "hour": self.hour % 24,
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.drift = 0, 0.0, 0.0
        return self.shown(), {}

    def step(self, action):
        bought = np.clip(self.charge + (action - 2) * 5e6, 0, 40e6) - self.charge
        cost = self.price * (bought / 0.93 if bought > 0 else bought * 0.93) + 6e-6 * abs(bought)
        self.charge += bought
        self.hour += 1
        self.drift = 0.8 * self.drift + 0.15 * self.np_random.normal()
        return self.shown(), -float(cost), False, self.hour == 168, {}


class HiddenArm(gym.Env):
    """One of three arms pays, for ten pulls, and only the last reward tells which. At best 9 pulls are paid."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arm = self.np_random.integers(3)
        self.pulls = 0
        return 0, {}

    def step(self, action):
        self.pulls += 1
        return 0, self.pay * (action == self.arm), self.pulls == 10, False, {}


class Overhead(_Gauge):
    """Pays `constant`, and up to 1 more for an action that fits x. After `ends_after` steps, every step terminates."""

    def __init__(self, constant, box=False, length=None, ends_after=None, **units):
        super().__init__(**units)
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)
        self._constant = constant
        self._box = box
        self._length = length
        self._steps_left = ends_after or np.inf

    def step(self, action):
        fit = 1 - (action[0] - self.x / 2) ** 2 if self._box else float(action == (self.x > 0))
        self.x = self.np_random.uniform(-1, 1)
        self.stage += 1
        self._steps_left -= 1
        terminated = self.stage == self._length or self._steps_left < 0
        reward = (self._constant + fit) * self.reward_scale
        return self.shown(self.x, 0), reward, terminated, self.stage == 20, {}


class Backlog(gym.Env):
    """Action 0 clears one job, and action 1 adds eight. Each job that waits costs 1, so random play drifts far away."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = int(self.np_random.integers(5))
        self.steps = 0
        return np.float32([self.jobs]), {}

    def step(self, action):
        self.jobs = max(0, self.jobs + (8 if action else -1))
        self.steps += 1
        return np.float32([self.jobs]), -float(self.jobs), False, self.steps == 25, {}
