"""Fits a run to the units of its observations and rewards, so that it learns the same in any.

With `agent.fit_units`:

- The network standardises its inputs, by statistics that are among its weights.
- The replay buffer keeps the env's own rewards, and divides them by the network's *reward unit* when they are drawn.
  So every loss, the user's too, sees rewards and values of about size 1. `Network.act` multiplies Q-values back.
- A large constant in the rewards is taken out with them, and `Network.act` adds it back.
- A categorical head's range grows to hold the returns.

Box actions need no data, since their bounds give their unit: see `networks/heads/action_units.py`.
"""

import math
from collections.abc import Mapping

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import TargetSettings
from hvd_rl.config.settings import Config
from hvd_rl.learner.learner import Learner
from hvd_rl.networks.heads.return_range import ReturnRange
from hvd_rl.networks.statistics import ObservationStatistics
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments
from hvd_rl.replay.reward_statistics import returns_to_go, stored_steps
from hvd_rl.replay.running_rewards import RunningRewards
from hvd_rl.replay.value_offset import RewardMoments
from hvd_rl.runs.array_files import gathered_rows
from hvd_rl.specs.rows import Rows

# The reward unit stays as it is until it is this far off. Values that chased a moving unit would lag behind it.
_UNIT_TOLERANCE = 2.0
# A categorical head's range grows where this share of the targets' probability falls outside it. That is looked at
# only every few target periods, in which the head learns what its atoms now stand for.
_MAX_CLIPPED_SHARE = 0.1
_TARGET_PERIODS_TO_SETTLE = 5
_MIN_UPDATES_TO_SETTLE = 200
_SAMPLE_ROWS = 50_000  # from which a table's bins are placed


class Units:
    """All ranks make every call together, and between updates."""

    def __init__(self, config: Config, learner: Learner, ranks: Ranks) -> None:
        self._settings = settings = config.agent
        self._ranks = ranks
        self._network = network = learner.network
        self._networks = [network] if learner.target is network else [network, learner.target]
        # A warm start keeps the statistics that its weights were trained with.
        self._fits_observations = settings.initial_weights is None
        self._normalizes = config.online and settings.normalize_rewards
        self._ranges: list[ReturnRange] = [
            head.return_range
            for head in (each.heads.get("q") for each in self._networks)
            if head is not None and getattr(head, "return_range", None)
        ]
        self._reward_unit: float | None = None  # a copy of the network's, which is 0 until it is fitted
        self._value_offset: float | None = None  # a copy of the network's
        self._return_bounds = (0.0, 0.0)  # that no episode of the rewards so far can pass

        self.observations = ObservationStatistics(network, ranks, config.actors.envs)
        self.rewards: RunningRewards | None = None
        if config.online and (settings.fit_units or self._normalizes or self._ranges):
            clip = None if self._normalizes else settings.reward_clip
            self.rewards = RunningRewards(settings.gamma, ranks, clip, settings.reward_constant or 0)

    # A log

    def fit_to_log(self, buffer: ReplayBuffer) -> None:
        """Fits to a buffer that holds only a log. A warm start keeps its reward unit."""
        self.forget_copies()
        if self._fits_observations and self._network.standardizers:
            self.observations.observe(buffer.arrays, buffer.usable_slots() - 1)
        if self._fits_observations and self._network.table_encodings:
            vectors = self._sample_of_vectors(buffer)
            for network in self._networks:
                for encoding in network.table_encodings:
                    encoding.fit(vectors)
        if not (self._settings.fit_units or self._ranges):
            return
        if self._settings.fit_units and not self._present_unit():
            self._fit_offset_to_log(buffer)
        self._scale_rewards(buffer)
        rewards, _, is_last = stored_steps(buffer, self._settings.gamma, self._settings.reward_clip)
        rewards = rewards.astype(np.float64) / buffer.reward_scale
        size = Moments.of(rewards[rewards != 0]).over_ranks(self._ranks).root_mean_square
        if self._settings.fit_units and size and not self._network.fitted_reward_unit:
            self._set_reward_unit(size)
        self._scale_rewards(buffer)
        if self._ranges:
            returns = returns_to_go(rewards, self._settings.gamma * ~is_last)
            self._note_rewards(self._job_extremes(rewards))
            self._cover(self._job_extremes(returns), buffer.reward_scale)

    def _sample_of_vectors(self, buffer: ReplayBuffer) -> np.ndarray:
        """Returns observations of a table from all ranks. Each is chosen by its bits, so ranks do not matter."""
        vectors = buffer.arrays["observation"][buffer.usable_slots() - 1]
        share = _SAMPLE_ROWS / sum(self._ranks.gather(len(vectors)))
        draws = vectors.view(np.uint32).sum(1, dtype=np.uint32) * np.uint32(2654435761) / 2**32
        is_chosen = draws < share
        if not any(self._ranks.gather(bool(is_chosen.any()))):  # as with only a few different rows
            return gathered_rows(self._ranks, {"vectors": np.unique(vectors, axis=0)})["vectors"]
        return gathered_rows(self._ranks, {"vectors": vectors[is_chosen]})["vectors"]

    def _fit_offset_to_log(self, buffer: ReplayBuffer) -> None:
        gamma = self._settings.gamma
        buffer.reward_scale = 1.0
        buffer.value_offset = 0.0
        rewards, terminal, _ = stored_steps(buffer, gamma, self._settings.reward_clip)
        by_rank = self._ranks.gather(RewardMoments.of(rewards, terminal).to_json())
        self._set_value_offset(RewardMoments().with_parts(by_rank).best_offset(gamma))

    def _job_extremes(self, values: np.ndarray) -> tuple[float, float]:
        by_rank = self._ranks.gather([float(values.min(initial=0)), float(values.max(initial=0))])
        return float(np.min(by_rank)), float(np.max(by_rank))

    def forget_copies(self) -> None:
        """Has to be called when the networks' weights have been loaded."""
        self._reward_unit = None
        self._value_offset = None

    # Rounds

    def lacks_statistics(self) -> bool:
        """Returns whether the network would act on raw observations, which may be huge."""
        return self._settings.fit_units and self._fits_observations and not self.observations.has_seen_any

    def observe(self, env_ids: np.ndarray, rows: Rows, updates_done: int) -> None:
        """Takes in a round's new rows."""
        if self.rewards:
            self.rewards.observe(env_ids, rows, self._present_offset())
            if self._settings.fit_units and self._follow_constant(self.rewards.unshifted):
                self.rewards.begin_again(env_ids, rows, self._present_offset())
        self.note_recurrent_rewards(rows)
        if updates_done == 0 or self._network.agent.sampler.rescales_inputs:
            self.observations.observe(rows)
        elif self._settings.fit_units and self._fits_observations:
            self.observations.follow(rows, *self._networks)

    def note_recurrent_rewards(self, rows: Rows) -> None:
        """A recurrent network keeps the statistics of the rewards that it is told."""
        if self._network.recurrent:
            for network in self._networks if self._settings.fit_units else [self._network]:
                assert network.recurrent is not None
                network.recurrent.note_rewards(rows, self._ranks)

    def before_round(self, buffer: ReplayBuffer, updates_done: int, *, will_learn: bool) -> None:
        if updates_done == 0:
            learns_from_replay = will_learn and not self._network.agent.sampler.rescales_inputs
            if self._settings.fit_units or learns_from_replay:
                self._standardize()
        if not will_learn:
            return
        rewards = self.rewards
        if rewards and rewards.has_seen_a_reward and self._settings.fit_units:
            self._follow_rewards(rewards)
        self._scale_rewards(buffer)
        if rewards and self._ranges:
            self._note_rewards(rewards.reward_extremes)
            self._cover(rewards.return_extremes, buffer.reward_scale)

    def after_round(self, buffer: ReplayBuffer, updates: range, metrics: Mapping[str, float]) -> None:
        """`metrics` are the means over these updates."""
        if self._network.agent.sampler.rescales_inputs:
            self._standardize()
        target_period = self._network.settings_of(TargetSettings).target_period_updates
        period = max(_TARGET_PERIODS_TO_SETTLE * target_period, _MIN_UPDATES_TO_SETTLE)
        if self._ranges and updates.stop // period > updates.start // period:
            limit = max(_MAX_CLIPPED_SHARE, 2 / self._ranges[0].atom_count)
            for return_range in self._ranges:
                return_range.double(
                    down=metrics.get("below_range", 0) > limit,
                    up=metrics.get("above_range", 0) > limit,
                    bounds=np.multiply(self._return_bounds, buffer.reward_scale),
                )

    def _standardize(self) -> None:
        if self._fits_observations:
            self.observations.apply(*self._networks)

    # The value offset

    def _present_offset(self) -> float:
        if self._value_offset is None:
            self._value_offset = self._network.value_offset
        return self._value_offset

    def _follow_constant(self, rewards: RewardMoments) -> bool:
        """Changes the offset if it no longer fits, as when episodes begin to terminate. Returns whether it did.

        The networks then have to learn the level of their values anew. So a run that learns well without an offset
        never takes one up, however steady its rewards become.
        """
        gamma = self._settings.gamma
        present = self._present_offset()
        shrinking = self._network.agent.offset_shrinking
        stays = rewards.still_fit(gamma, present, shrinking) if present else bool(self._present_unit())
        if stays or rewards.best_offset(gamma, shrinking) == present:
            return False
        self._set_value_offset(rewards.best_offset(gamma, shrinking))
        return True

    def _set_value_offset(self, offset: float) -> None:
        for network in self._networks:
            network.value_offset = offset
        self.forget_copies()

    # The reward unit

    def _present_unit(self) -> float:
        if self._reward_unit is None:  # reading it from a GPU in every round would cost a wait
            self._reward_unit = self._network.fitted_reward_unit
        return self._reward_unit

    def _follow_rewards(self, rewards: RunningRewards) -> None:
        by_returns = self._normalizes or self._network.agent.learns_in_return_deviations
        wanted = rewards.return_deviation if by_returns else rewards.reward_size
        present = self._present_unit()
        if not present / _UNIT_TOLERANCE <= wanted <= present * _UNIT_TOLERANCE:
            self._set_reward_unit(wanted)

    def _set_reward_unit(self, unit: float) -> None:
        """Changes the unit, and what the networks have learned with it, as Pop-Art does (van Hasselt et al., 2016).

        Before the first reward they have learned no values, so their outputs keep their size.
        """
        present = self._present_unit()
        for network in self._networks:
            if present:
                network.agent.rescale_values(network, present / unit)
            network.fitted_reward_unit = unit
        for return_range in self._ranges:
            return_range.rescale((present or 1) / unit)
        self.forget_copies()

    def _scale_rewards(self, buffer: ReplayBuffer) -> None:
        if self._settings.fit_units:
            buffer.reward_scale = 1 / (self._present_unit() or 1)
            buffer.value_offset = self._present_offset()
        elif self._normalizes and self.rewards:
            buffer.reward_scale = 1 / self.rewards.return_deviation
        buffer.clips_scaled_rewards = self._normalizes

    # A categorical head's range

    def _note_rewards(self, extremes: tuple[float, float]) -> None:
        gamma = self._settings.gamma
        horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
        lowest, highest = (reward * horizon if reward else 0.0 for reward in extremes)
        self._return_bounds = min(lowest, self._return_bounds[0]), max(highest, self._return_bounds[1])

    def _cover(self, return_extremes: tuple[float, float], reward_scale: float) -> None:
        for return_range in self._ranges:
            return_range.cover(
                np.multiply(return_extremes, reward_scale), np.multiply(self._return_bounds, reward_scale)
            )
