"""Where a run stands, and what its next round has to do. Every count is for the whole job."""

import math
from fractions import Fraction

from hvd_rl.agents.registry import make_agent
from hvd_rl.config.settings import Config
from hvd_rl.runs.checkpoints.manifests import Progress

_LOG_LINES = 100
_MAX_LOG_PERIOD = 10_000


class Schedule:
    """A run's *position* and its `length` count env steps, or offline updates."""

    def __init__(self, config: Config) -> None:
        train = config.train
        self._online = config.online
        self._overlaps = train.overlap_acting
        if config.online:
            cadence = make_agent(config.agent).sampler.cadence(config)
            whole_multiples = math.ceil(Fraction(train.env_steps or 0, cadence.length_multiple))
            self.length = whole_multiples * cadence.length_multiple
            self._round_length = train.round_env_steps
            self._warmup = cadence.warmup_steps
            self._updates_per_position = cadence.updates_per_step
            self._evaluation_period = config.evaluation.every_env_steps
        else:
            self.length = train.updates or 0
            self._round_length = train.round_updates
            self._warmup = 0
            self._updates_per_position = Fraction(1)
            self._evaluation_period = config.evaluation.every_updates
        self.total_updates = self._updates_by(self.length)
        self.round_updates = max(1, math.ceil(self._round_length * self._updates_per_position))
        self._log_period = min(max(self.length // _LOG_LINES, 1), _MAX_LOG_PERIOD)

    def position(self, progress: Progress) -> int:
        return progress.env_steps if self._online else progress.updates

    def next_updates(self, progress: Progress) -> range:
        """Returns the next round's updates: online, all that the steps so far have earned."""
        first = progress.updates + progress.skipped_updates
        return range(first, self._updates_by(progress.env_steps) if self._online else self._round_end(first))

    def next_steps(self, progress: Progress) -> range:
        """Returns the next round's env steps. Without `train.overlap_acting`, a round acts or learns."""
        if not self._online or (not self._overlaps and self.next_updates(progress)):
            return range(0)
        return range(progress.env_steps, self._round_end(progress.env_steps))

    def finished(self, progress: Progress) -> bool:
        return not self.next_steps(progress) and not self.next_updates(progress)

    def log_due(self, progress: Progress, logged_at: int) -> bool:
        return self._has_crossed_period(progress, logged_at, self._log_period)

    def evaluation_due(self, progress: Progress, evaluated_at: int) -> bool:
        period = self._evaluation_period
        return period is not None and self._has_crossed_period(progress, evaluated_at, period)

    def _updates_by(self, position: int) -> int:
        return math.floor(max(position - self._warmup, 0) * self._updates_per_position)

    def _round_end(self, position: int) -> int:
        return min((position // self._round_length + 1) * self._round_length, self.length)

    def _has_crossed_period(self, progress: Progress, last: int, period: int) -> bool:
        """It never has at the very end, which is logged and evaluated anyway."""
        position = self.position(progress)
        return position < self.length and position // period > last // period
