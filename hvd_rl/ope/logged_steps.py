"""Whole episodes of a log as plain arrays, which is how the estimators take them."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.replay.moments import Moments
from hvd_rl.replay.reward_statistics import ValueUnits, horizon, value_units
from hvd_rl.specs.episodes import index_within_runs
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows
from hvd_rl.specs.spaces import ActionSpec

_MAX_DEVIATIONS = 10
_MIN_WHOLE_SHARE = 0.25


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
    # [steps]: the behaviour policy's probability of the action, or its density in the units of `action`
    propensity: np.ndarray | None = None
    mask: np.ndarray | None = None  # [steps, actions]: the legal ones
    # [episodes]: whether it is whole at its beginning. Returns are from those starts, and by default from all.
    is_whole: np.ndarray | None = None
    max_length: int | None = None  # longer episodes count as several, each cut where the next begins
    # A Box's action is `action_centre + action_radius * action`.
    action_centre: np.ndarray | float = 0
    action_radius: np.ndarray | float = 1

    @classmethod
    def from_rows(cls, rows: Rows, action_spec: ActionSpec, gamma: float) -> "LoggedSteps":
        """Returns the steps in a replay buffer's rows, which also have a column `features`."""
        step_rows = np.flatnonzero(rows["kind"] != NO_STEP)
        actions = rows["action"][step_rows]
        steps = cls(
            features=standardized(rows["features"]),
            state=step_rows - 1,  # a row holds the action that led to its observation
            action=actions,
            reward=rows["reward"][step_rows].astype(np.float64),
            terminal=rows["kind"][step_rows] == TERMINAL,
            gamma=gamma,
            discrete=action_spec.discrete,
            propensity=rows["propensity"][step_rows].astype(np.float64) if "propensity" in rows else None,
            mask=rows["mask"][step_rows - 1] if "mask" in rows else None,
        )
        if action_spec.discrete:
            return replace(
                steps, action=(actions[:, None] == np.arange(action_spec.count)).astype(np.float32)
            )
        centre = (actions.max(0) + actions.min(0)) / 2
        radius = np.ptp(actions, axis=0) / 2
        radius = np.where(radius == 0, 1, radius)
        return replace(
            steps,
            action=(actions - centre) / radius,
            propensity=None if steps.propensity is None else steps.propensity * radius.prod(dtype=np.float64),
            action_centre=centre,
            action_radius=radius,
        )

    def where(self, chosen: np.ndarray) -> "LoggedSteps":
        """Returns the flagged steps, which have to be whole episodes or their later parts."""
        is_kept = np.zeros(len(self.features), bool)
        is_kept[self.state[chosen]] = is_kept[self.state[chosen] + 1] = True
        steps = replace(
            self,
            features=self.features[is_kept],
            state=is_kept.cumsum()[self.state[chosen]] - 1,
            action=self.action[chosen],
            reward=self.reward[chosen],
            terminal=self.terminal[chosen],
            propensity=None if self.propensity is None else self.propensity[chosen],
            mask=None if self.mask is None else self.mask[chosen],
        )
        begins_whole = (
            self.time == 0 if self.is_whole is None else (self.time == 0) & self.is_whole[self.episode]
        )
        return replace(steps, is_whole=begins_whole[chosen][steps.first_steps])

    def scaled(self, policy: np.ndarray) -> np.ndarray:
        """Returns a policy's probabilities, or its Box actions, in the form of the logged `action`."""
        return ((policy - self.action_centre) / self.action_radius).astype(np.float32)

    def episode_sums(self, step_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.episode, step_values)

    # One value for each episode

    @functools.cached_property
    def first_steps(self) -> np.ndarray:
        firsts = np.flatnonzero(np.diff(self.state, prepend=-2) > 1)
        if self.max_length is None:
            return firsts
        return np.flatnonzero(
            index_within_runs(np.diff(firsts, append=len(self.state))) % self.max_length == 0
        )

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

    @property
    def start_weights(self) -> np.ndarray:
        """Each episode's weight in the mean return. Where hardly one is whole, all count from where they stand."""
        if self.is_whole is None or self.is_whole.mean() < _MIN_WHOLE_SHARE:
            return np.full(self.episode_count, 1 / self.episode_count)
        return self.is_whole / self.is_whole.sum()

    @property
    def discounts_after_cut(self) -> np.ndarray:
        """The discount of what would follow each episode's last step, which is 0 if it terminated."""
        return self.gamma**self.lengths * ~self.terminal[self.last_steps]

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
