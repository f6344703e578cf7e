"""Where a run stands, and what its next round has to do. Every count is for the whole job."""

import math
from fractions import Fraction

from hvd_rl.agents.agent import make_agent
from hvd_rl.config.settings import Config
from hvd_rl.runs.checkpoints.manifests import Progress

_LOG_LINES = 100
_MAX_LOG_PERIOD = 10_000


class Schedule:
    def __init__(self, config: Config) -> None:
        train, self._online = config.train, config.online
        self._overlap = train.overlap_acting
        if not config.online:
            self.length, self._round = train.updates or 0, train.round_updates
            self._warmup, self._ratio = 0, Fraction(1)
            self._evaluation_period = config.evaluation.every_updates
        else:
            self._ratio, self._warmup, multiple, _ = make_agent(config.agent).sampler.cadence(config)
            self.length, self._round = (
                -(-(train.env_steps or 0) // multiple) * multiple,
                train.round_env_steps,
            )
            self._evaluation_period = config.evaluation.every_env_steps
        self.total_updates = self._updates_by(self.length)
        self.round_updates = max(1, math.ceil(self._round * self._ratio))
        self._log_period = min(max(self.length // _LOG_LINES, 1), _MAX_LOG_PERIOD)

    def _updates_by(self, position: int) -> int:
        return math.floor(max(position - self._warmup, 0) * self._ratio)

    def position(self, progress: Progress) -> int:
        """In the unit of the run's length."""
        return progress.env_steps if self._online else progress.updates

    def next_updates(self, progress: Progress) -> range:
        first = progress.updates + progress.skipped_updates
        return range(first, self._updates_by(progress.env_steps) if self._online else self._round_end(first))

    def next_steps(self, progress: Progress) -> range:
        if not self._online or (not self._overlap and self.next_updates(progress)):
            return range(0)
        return range(progress.env_steps, self._round_end(progress.env_steps))

    def _round_end(self, position: int) -> int:
        return min((position // self._round + 1) * self._round, self.length)

    def finished(self, progress: Progress) -> bool:
        return not self.next_steps(progress) and not self.next_updates(progress)

    def log_due(self, progress: Progress) -> bool:
        return self._crossed(progress, progress.logged_at, self._log_period)

    def evaluation_due(self, progress: Progress) -> bool:
        """Never at the very end, where the final evaluation follows anyway."""
        period = self._evaluation_period
        return period is not None and self._crossed(progress, progress.evaluated_at, period)

    def _crossed(self, progress: Progress, last: int, period: int) -> bool:
        position = self.position(progress)
        return position < self.length and position // period > last // period
