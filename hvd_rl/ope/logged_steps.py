"""Whole episodes of a log as plain arrays, which is how the estimators take them."""

import functools
from dataclasses import dataclass

import numpy as np

from hvd_rl.replay.moments import Moments
from hvd_rl.replay.reward_statistics import ValueUnits, horizon, value_units
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows
from hvd_rl.specs.spaces import ActionSpec

_MAX_DEVIATIONS = 10


def episode_slots(kinds: np.ndarray) -> np.ndarray:
    """Returns the slots of a replay buffer that hold a step, or the first observation of an episode."""
    is_step = kinds != NO_STEP
    return np.flatnonzero(is_step | np.roll(is_step, -1))


@dataclass(frozen=True)
class LoggedSteps:
    """The steps of whole episodes, one episode after another.

    An episode of T steps has T + 1 states in a row, so a step leads from `state` to `state + 1`.
    """

    features: np.ndarray  # [states, features], standardised
    state: np.ndarray  # [steps]: the index of the state in which the step was taken
    action: np.ndarray  # [steps, width]: one-hot if `discrete`, else a vector in [-1, 1]
    reward: np.ndarray  # [steps]
    terminal: np.ndarray  # [steps]
    gamma: float
    discrete: bool = True
    propensity: np.ndarray | None = None  # [steps]: the behaviour policy's probability of the action

    @classmethod
    def from_rows(
        cls, rows: Rows, policies: np.ndarray, action_spec: ActionSpec, gamma: float
    ) -> tuple["LoggedSteps", np.ndarray]:
        """Returns the steps in a replay buffer's rows, which also have a column `features`.

        It returns `policies` [states, policies, width] with them, scaled as the logged actions are.
        """
        step_rows = np.flatnonzero(rows["kind"] != NO_STEP)
        actions = rows["action"][step_rows]
        propensity = None
        if action_spec.discrete:
            actions = (actions[:, None] == np.arange(action_spec.count)).astype(np.float32)
            if "propensity" in rows:
                propensity = rows["propensity"][step_rows].astype(np.float64)
        else:
            centre = (actions.max(0) + actions.min(0)) / 2
            radius = np.ptp(actions, axis=0) / 2
            radius = np.where(radius == 0, 1, radius)
            actions = (actions - centre) / radius
            policies = (policies - centre) / radius
        steps = cls(
            features=standardized(rows["features"]),
            state=step_rows - 1,  # a row holds the action that led to its observation
            action=actions,
            reward=rows["reward"][step_rows].astype(np.float64),
            terminal=rows["kind"][step_rows] == TERMINAL,
            gamma=gamma,
            discrete=action_spec.discrete,
            propensity=propensity,
        )
        return steps, policies

    def resample(self, generator: np.random.Generator) -> np.ndarray:
        """Draws a bootstrap sample, and returns how often each episode is in it."""
        drawn = generator.integers(0, self.episode_count, self.episode_count)
        return np.bincount(drawn, minlength=self.episode_count)

    # One value for each episode

    @functools.cached_property
    def first_steps(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.state, prepend=-2) > 1)

    @functools.cached_property
    def last_steps(self) -> np.ndarray:
        return self.first_steps + self.lengths - 1

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.first_steps, append=len(self.state))

    @property
    def start_states(self) -> np.ndarray:
        return self.state[self.first_steps]

    @property
    def final_states(self) -> np.ndarray:
        return self.state[self.last_steps] + 1

    # One value for each step

    @functools.cached_property
    def episode(self) -> np.ndarray:
        """The index of each step's episode."""
        return np.repeat(np.arange(self.episode_count), self.lengths)

    @functools.cached_property
    def time(self) -> np.ndarray:
        """The index of each step within its episode."""
        return np.arange(len(self.state)) - self.first_steps[self.episode]

    @property
    def is_last(self) -> np.ndarray:
        """Whether each step is the last of its episode, be that terminated or cut."""
        return np.roll(self.time, -1) == 0

    # Of the whole log

    @property
    def episode_count(self) -> int:
        return len(self.first_steps)

    @functools.cached_property
    def units(self) -> ValueUnits:
        return value_units(self.reward, self.terminal, self.is_last, self.gamma)

    @property
    def horizon(self) -> float:
        """The discounted length of an episode."""
        return horizon(self.gamma, float(self.terminal.mean()))


def standardized(features: np.ndarray) -> np.ndarray:
    """Returns the features that vary, centred and scaled, and a last column of ones.

    A NaN becomes the mean, and a further column marks it.
    """
    missing = np.isnan(features)
    moments = Moments.of_present(features.astype(np.float64))
    varies = moments.deviation > 1e-7 * np.abs(moments.mean)
    # Flags get a fixed scale, because that of a rare category would be huge when divided by its deviation.
    is_flag = ((features == 0) | (features == 1) | missing).all(0)
    scaled = (features - moments.mean) / np.where(varies & ~is_flag, moments.deviation, 0.5)
    filled = np.where(missing, 0, scaled.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS))
    columns = [filled[:, varies], missing[:, missing.any(0)], np.ones((len(features), 1))]
    return np.concatenate(columns, 1, dtype=np.float32)
