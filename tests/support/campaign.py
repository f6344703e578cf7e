"""A campaign with known values: its log, and an env that gives the log's columns.

A call earns 3 from a customer on the plan `plus`, 5 on `<b>gold</b>`, and loses 1 on `basic`. A mail earns 0.5, a
visit 8, and `none` nothing. Under a uniform logger and the first two plans, a customer is worth 0.5, and at best 1.75.
"""

import gymnasium as gym
import numpy as np
import pandas as pd

GOLD = "<b>gold</b>"
CALL_PAYS = {"basic": -1, "plus": 3, GOLD: 5}
OTHERS_PAY = {"mail": 0.5, "none": 0, "visit": 8}
ACTIONS = ["call", "mail", "none"]


def pay(plan, action):
    return CALL_PAYS[plan] if action == "call" else OTHERS_PAY[action]


def customers(month, count=3000, plans=("basic", "plus")):
    generator = np.random.default_rng(month)
    days = np.sort(generator.integers(0, 28, count))
    frame = pd.DataFrame({"customer": [f"C{month}-{row}" for row in range(count)]})
    frame["date"] = pd.Timestamp(2025, month, 1) + pd.to_timedelta(days, "D")
    return frame.assign(plan=generator.choice(plans, count), age=generator.integers(18, 80, count))


def with_profits(frame, seed=0):
    noise = np.random.default_rng(seed).normal(size=len(frame))
    return frame.assign(profit=(np.array(list(map(pay, frame["plan"], frame["offer"]))) + noise).round(2))


def uniform_log(month, actions=ACTIONS, **options):
    frame = customers(month, **options)
    offers = np.random.default_rng([month, 1]).choice(actions, len(frame))
    return with_profits(frame.assign(offer=offers, propensity=1 / len(actions)), month)


def calls_the_young(row):
    """Is worth (1 + 0.5) / 2."""
    return "call" if row["age"] < 49 else "mail"


class Campaign(gym.Env):
    """Its actions are in another order than a log's sorted ones."""

    LABELS = ("none", "call", "mail")
    action_space = gym.spaces.Discrete(3)

    def __init__(self, plan_as_text=False):
        self.plan_as_text = plan_as_text
        plan = gym.spaces.Text(9) if plan_as_text else gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Dict(plan=plan, age=gym.spaces.Box(18, 80, (), np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        index = int(self.np_random.integers(2))
        self.plan = ["basic", "plus"][index]
        age = np.array(self.np_random.integers(18, 80), np.float32)
        self.observation = {"plan": self.plan if self.plan_as_text else index, "age": age}
        return self.observation, {}

    def step(self, action):
        return (
            self.observation,
            pay(self.plan, self.LABELS[action]) + self.np_random.normal(),
            True,
            False,
            {},
        )
