"""Whole episodes of a log as plain arrays, which is how the estimators of a policy's value take them."""

import functools
from dataclasses import dataclass

import numpy as np

from hvd_rl.replay.moments import Moments
from hvd_rl.replay.reward_statistics import ValueUnits, horizon, value_units
from hvd_rl.specs.rows import TERMINAL, Rows
from hvd_rl.specs.spaces import ActionSpec


def episode_slots(kinds: np.ndarray) -> np.ndarray:
    """The rows of the steps among these, and of their episodes' first observations."""
    return np.flatnonzero((kinds != 0) | np.roll(kinds != 0, -1))


@dataclass(frozen=True)
class LoggedSteps:
    """An episode of T steps has T + 1 states in a row, so a step leads from `state` to `state + 1`."""

    features: np.ndarray  # [states, features], standardised
    state: np.ndarray  # [steps]
    action: np.ndarray  # [steps, width]: one-hot if `discrete`, else a vector in [-1, 1]
    reward: np.ndarray
    terminal: np.ndarray
    gamma: float
    discrete: bool = True
    propensity: np.ndarray | None = None

    @classmethod
    def of(
        cls, rows: Rows, policies: np.ndarray, action: ActionSpec, gamma: float
    ) -> tuple["LoggedSteps", np.ndarray]:
        """From a store's rows with `features`. Also returns the policies' actions in the form of `action`."""
        at = np.flatnonzero(rows["kind"])
        logged = rows["action"][at]
        if action.discrete:
            logged = (logged[:, None] == np.arange(action.count)).astype(np.float32)
        else:
            centre, radius = (logged.max(0) + logged.min(0)) / 2, np.ptp(logged, axis=0) / 2
            logged, policies = ((own - centre) / np.where(radius, radius, 1) for own in (logged, policies))
        known = action.discrete and "propensity" in rows
        facts = logged, rows["reward"][at].astype(np.float64), rows["kind"][at] == TERMINAL, gamma
        propensity = rows["propensity"][at].astype(np.float64) if known else None
        return cls(standardized(rows["features"]), at - 1, *facts, action.discrete, propensity), policies

    def resample(self, generator: np.random.Generator) -> np.ndarray:
        """How often each episode is drawn into a bootstrap sample."""
        count = len(self.firsts)
        return np.bincount(generator.integers(0, count, count), minlength=count)

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        """Each episode's first step."""
        return np.flatnonzero(np.diff(self.state, prepend=-2) > 1)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.firsts, append=len(self.state))

    @functools.cached_property
    def lasts(self) -> np.ndarray:
        return self.firsts + self.lengths - 1

    @functools.cached_property
    def episode(self) -> np.ndarray:
        """Of each step, from 0."""
        return np.repeat(np.arange(len(self.firsts)), self.lengths)

    @functools.cached_property
    def age(self) -> np.ndarray:
        """The steps before each in its episode."""
        return np.arange(len(self.state)) - self.firsts[self.episode]

    @functools.cached_property
    def units(self) -> ValueUnits:
        return value_units(self.reward, self.terminal, np.roll(self.age, -1) == 0, self.gamma)

    @property
    def horizon(self) -> float:
        return horizon(self.gamma, float(self.terminal.mean()))


def standardized(features: np.ndarray) -> np.ndarray:
    """Without constant columns. A NaN becomes the mean, and a further column marks it."""
    missing = np.isnan(features)
    moments = Moments.of_present(features.astype(np.float64))
    varies = moments.deviation > 1e-7 * np.abs(moments.mean)
    # The flag of a rare category would be huge.
    flags = ((features == 0) | (features == 1) | missing).all(0)
    scaled = (features - moments.mean) / np.where(varies & ~flags, moments.deviation, 0.5)
    kept = [np.where(missing, 0, scaled.clip(-10, 10))[:, varies], missing[:, missing.any(0)]]
    return np.concatenate([*kept, np.ones((len(features), 1))], 1, dtype=np.float32)
