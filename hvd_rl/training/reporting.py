"""Turns what the rounds measure into metrics, progress lines and advice."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hvd_rl.actors.collector import FinishedEpisode
from hvd_rl.actors.scores import info_column_means
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import core_share
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, Pace, clock_text
from hvd_rl.learner.learner import Learner
from hvd_rl.learner.stats import ChunkResult
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.runs.metrics import MetricsLog
from hvd_rl.training.callbacks import Callbacks
from hvd_rl.training.envs import takes_turns
from hvd_rl.training.schedule import Schedule

# Acting overlaps sampling and learning, and `allreduce` is a part of learning.
PHASES = ("acting", "sampling", "learning", "allreduce", "waiting", "evaluating", "checkpointing")
_RECENT_EPISODES = 100
_ADVICE_AFTER_SECONDS = 20
_ESTIMATE_AFTER_SECONDS = 2


class Reporter:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        learner: Learner,
        coordinator: Coordinator,
        console: Console,
        log: MetricsLog | None,
        callbacks: Callbacks,
    ) -> None:
        self._config, self._progress, self._learner, self._coordinator = (
            config,
            progress,
            learner,
            coordinator,
        )
        self._console, self._log, self._schedule = console, log, Schedule(config)
        self._began = time.monotonic() - progress.seconds
        self._callbacks, self._agent = callbacks, learner.network.agent
        self._explores = config.online and any(
            k.startswith("exploration.") for k in self._agent.used_keys(config)
        )
        self._pace, self._pace_of_learning = Pace(self._schedule.position(progress)), False
        self._at_last_line = (progress.seconds, progress.env_steps, progress.updates)
        self._sums: Counter[str] = Counter()
        self._episodes: list[FinishedEpisode] = []
        self._latest: dict[str, float] = {}
        self.spent: dict[str, float] = dict.fromkeys(PHASES, 0.0) | progress.phase_seconds
        self._when_learning_began: dict[str, float] | None = None

    @property
    def lines(self) -> int:
        return self._log.lines if self._log else 0

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.spent[phase] += time.monotonic() - began

    def learned(self, result: ChunkResult) -> None:
        self._sums.update(result.metrics)
        self.spent["allreduce"] += result.allreduce_seconds
        self._when_learning_began = self._when_learning_began or dict(self.spent)

    def collected(self, episodes: list[FinishedEpisode]) -> None:
        self._episodes += episodes

    def tick(self) -> None:
        self._progress.seconds, self._progress.phase_seconds = (
            time.monotonic() - self._began,
            dict(self.spent),
        )

    def show(self, bar: Callable[..., None]) -> None:
        position, length = self._schedule.position(self._progress), self._schedule.length
        if self._when_learning_began and not self._pace_of_learning:
            # Neither the warm-up nor the round that compiles says how long the rest will take.
            self._pace, self._pace_of_learning = Pace(position), True
        unit, rate = "steps" if self._config.online else "updates", self._pace.rate(position)
        shown = {"return": "exploring return", "epsilon": "epsilon", "loss": "loss"}
        if not self._latest.get("train/epsilon"):  # after the warm-up of an agent that explores otherwise
            del shown["epsilon"]
        parts = [f"{position:,}/{length:,} {unit}"]
        parts += [
            f"{label} {self._latest[key]:.{4 if name == 'return' else 3}g}"
            for name, label in shown.items()
            if (key := f"train/{name}") in self._latest
        ]
        parts += [f"{rate:,.0f} {unit}/s"] * bool(rate)
        if rate and self._pace_of_learning and self._pace.seconds >= _ESTIMATE_AFTER_SECONDS:
            parts.append(f"{clock_text((length - position) / rate)} left")
        bar(position / length, "  ".join(parts))

    def log_training(self) -> None:
        """One line for all since the last. A collective."""
        progress, config = self._progress, self._config
        self.tick()
        now = progress.seconds, progress.env_steps, progress.updates
        seconds, steps, updates = np.subtract(now, self._at_last_line).tolist()
        if not steps and not updates:
            return
        self._at_last_line, progress.logged_at = now, self._schedule.position(progress)
        values = self._episode_values() | {name: total / updates for name, total in self._sums.items()}
        self._sums.clear()
        values |= {"learning_rate": self._learner.learning_rate, "updates_per_second": updates / seconds}
        values |= self._agent.round_metrics if updates else {}
        if config.online:
            values["steps_per_second"] = steps / seconds
        if self._explores:
            upcoming = progress.env_steps + np.arange(config.actors.envs if config.exploration.ladder else 1)
            values["epsilon"] = float(self._agent.epsilon(config, upcoming).mean())
        if self._agent.has_target:
            values["target_copies"] = self._learner.target_copies
        self._latest |= (line := {f"train/{name}": value for name, value in values.items()})
        self.write(line | {f"time/{phase}_seconds": round(spent, 3) for phase, spent in self.spent.items()})
        self._advise()

    def _episode_values(self) -> dict[str, float]:
        """They travel as columns, since vector envs may finish thousands in a round."""
        progress, by_rank = (
            self._progress,
            self._coordinator.ranks.gather(list(zip(*self._episodes, strict=True))),
        )
        self._episodes = []
        if not any(by_rank):
            return {}
        steps, scores, lengths, infos = map(np.concatenate, zip(*filter(None, by_rank), strict=True))
        order = steps.argsort()
        progress.episodes += len(order)
        progress.recent_returns = (progress.recent_returns + scores[order].tolist())[-_RECENT_EPISODES:]
        return {
            "return": float(np.mean(progress.recent_returns)),
            "new_return": float(scores[order].mean()),
            "episode_length": float(lengths.mean()),
            "episodes": progress.episodes,
        } | info_column_means(infos[order], self._config.env.info_metrics)

    def write(self, values: dict[str, Any]) -> None:
        self.tick()
        progress = self._progress
        place = {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "seconds": round(progress.seconds, 3),
        }
        line = {name: value for name, value in (place | values).items() if math.isfinite(value)}
        self._coordinator.each(
            lambda: self._log.write(self._schedule.position(progress), line) if self._log else None
        )
        training = any(name.startswith("train/") for name in values)
        self._callbacks.note("on_metrics" if training else "on_evaluation", line)

    def _advise(self) -> None:
        if self._when_learning_began is None:
            return
        spent = {phase: self.spent[phase] - self._when_learning_began[phase] for phase in PHASES}
        total = spent["sampling"] + spent["learning"] + spent["waiting"]
        if total < _ADVICE_AFTER_SECONDS:
            return
        if spent["allreduce"] > total / 2:
            period = self._config.train.sync_period_updates
            averaging = "a longer" if period > 1 else "periodic averaging, with a"
            cure = (
                f"Fewer ranks would be faster, or a larger train.batch_size with fewer updates, or {averaging} "
                f"train.sync_period_updates such as {max(2 * period, 32)}."
            )
            if core_share(self._coordinator.ranks.local_size) < 1:
                cure = "This host has more ranks than cores, so they wait for each other's turn. Start fewer."
            self._console.warn(
                f"{spent['allreduce'] / total:.0%} of the time goes to the allreduce. {cure}",
                once_for="allreduce",
            )
        if spent["waiting"] > total / 2 and self._config.online:
            cure = (
                "Raise actors.envs and actors.processes, or train.round_env_steps if the envs are uneven; "
                "`hvd-rl check-env` suggests values."
            )
            if takes_turns(self._config, self._coordinator.ranks.local_size):
                cure = "They share this rank's one core with it, so only more cores would help."
            self._console.warn(
                f"The learner waits for the envs {spent['waiting'] / total:.0%} of the time. {cure}",
                once_for="waiting",
            )
