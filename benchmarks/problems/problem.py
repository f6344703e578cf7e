"""What the problems share: a finite set of states, weekly decisions, and loggers of three kinds.

A policy is an array of probabilities, [states, actions]. A quantity's `actions` are a fine grid.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

GAMMA = 0.99
# `noisy` is a rule of thumb that explores, and `rigid` hardly does. In a `changed` log, the first gives way
# halfway through to a nearly optimal one.
LOGGERS = ("noisy", "rigid", "changed")
_FIRST_MONDAY = np.datetime64("2025-01-06")

Columns = dict[str, np.ndarray]


class Outcome(NamedTuple):
    reward: np.ndarray
    ended: np.ndarray
    next_state: np.ndarray


class Problem:
    """A problem with Discrete actions."""

    name: str
    preset = "offline"
    episodes: int  # in a log
    weeks: int  # after which the log is cut
    actions: np.ndarray
    start: np.ndarray  # [states]: the probability that an episode begins there
    allowed: np.ndarray | bool = True  # [states, actions]
    rule: np.ndarray  # [states]: the index of the action of the rule of thumb
    noise: tuple[float, float, float]  # of the noisy, the rigid and the nearly optimal logger
    logs_propensities = True

    def q_values(self, values: np.ndarray) -> np.ndarray:
        """Returns [states, actions], given the values of the next states."""
        raise NotImplementedError

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        raise NotImplementedError

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        """Returns the columns that a policy sees."""
        raise NotImplementedError

    def first_weeks(self, generator: np.random.Generator) -> np.ndarray:
        """Returns the week in which each episode begins."""
        return generator.integers(0, self.weeks, self.episodes)

    # Exact values

    def state_values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """Returns the values of a policy, or of the best one."""
        values = np.zeros(len(self.start))
        while True:
            q = self.q_values(values)
            backed_up = np.where(self.allowed, q, -np.inf).max(1) if policy is None else (policy * q).sum(1)
            if np.allclose(backed_up, values, rtol=1e-9):
                return backed_up
            values = backed_up

    def value(self, policy: np.ndarray | None = None) -> float:
        return float(self.start @ self.state_values(policy))

    @cached_property
    def best_actions(self) -> np.ndarray:
        return np.where(self.allowed, self.q_values(self.state_values()), -np.inf).argmax(1)

    def logger(self, kind: str) -> np.ndarray:
        """Returns the policy that is in force when a log of this kind ends."""
        usual = self.best_actions if kind == "changed" else self.rule
        return self.around(usual, self.noise[LOGGERS.index(kind)])

    def around(self, usual: np.ndarray, noise: float) -> np.ndarray:
        """Returns the policy that takes the `usual` actions, but a random one with the probability `noise`."""
        allowed = np.broadcast_to(self.allowed, (len(usual), len(self.actions)))
        return (1 - noise) * np.eye(len(self.actions))[usual] + noise * allowed / allowed.sum(
            1, keepdims=True
        )

    def policy_of(self, trained: Any) -> np.ndarray:
        """Returns the probabilities of a loaded policy, over the readings that a state may show."""
        count = len(self.start)
        repeats = max(4, 20_000 // count)
        taken = trained.act(self.readings(np.arange(count).repeat(repeats), np.random.default_rng(0)))
        return self.as_probabilities(taken).reshape(count, repeats, -1).mean(1)

    def as_probabilities(self, taken: np.ndarray) -> np.ndarray:
        return (taken[:, None] == self.actions).astype(np.float32)

    # Logs

    def log(self, kind: str, seed: int) -> Columns:
        """Returns a log's columns, with its rows by date."""
        generator = np.random.default_rng(seed)
        early = self.logger("noisy" if kind == "changed" else kind)
        late = self.logger(kind)
        episodes = np.arange(self.episodes)
        states = generator.choice(len(self.start), self.episodes, p=self.start)
        weeks = self.first_weeks(generator)
        parts = []
        while len(episodes):
            chances = np.where((weeks < self.weeks // 2)[:, None], early[states], late[states])
            actions = draw(chances, generator)
            outcome = self.step(states, actions, generator)
            part = {
                "episode": episodes,
                "date": _FIRST_MONDAY + 7 * weeks,
                **self.readings(states, generator),
            }
            part |= {"action": self.actions[actions], "reward": outcome.reward.round(2)}
            part["terminated"] = outcome.ended
            if self.logs_propensities:
                part["propensity"] = self.as_propensity(chances[np.arange(len(actions)), actions])
            parts.append(part)
            goes_on = ~outcome.ended & (weeks + 1 < self.weeks)
            episodes = episodes[goes_on]
            states = outcome.next_state[goes_on]
            weeks = weeks[goes_on] + 1
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        by_date = np.lexsort((columns["episode"], columns["date"]))
        return {name: column[by_date] for name, column in columns.items()}

    def as_propensity(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.round(6)


class QuantityProblem(Problem):
    """A problem whose action is a quantity. The loggers' `noise` is a deviation."""

    preset = "offline-continuous"

    @property
    def spacing(self) -> float:
        return float(self.actions[1] - self.actions[0])

    def around(self, usual: np.ndarray, noise: float) -> np.ndarray:
        """Returns a Gaussian about the `usual` actions, which is drawn again where it passes the grid's ends."""
        weights = np.exp(-0.5 * ((self.actions - self.actions[usual, None]) / noise) ** 2)
        return weights / weights.sum(1, keepdims=True)

    def as_probabilities(self, taken: np.ndarray) -> np.ndarray:
        """Shares each quantity between its two neighbours on the grid."""
        inside = taken.reshape(-1, 1).clip(self.actions[0], self.actions[-1])
        return (1 - np.abs(inside - self.actions) / self.spacing).clip(0)

    def as_propensity(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities / self.spacing


def draw(probabilities: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns an index for each row of probabilities."""
    totals = probabilities.cumsum(1)
    return (totals < totals[:, -1:] * generator.random((len(totals), 1))).sum(1)
