"""Turns what the rounds measure into metrics, progress lines and advice."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.actors.collector import FinishedEpisode
from hvd_rl.actors.scores import info_column_means
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import core_share
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, Pace, clock_text, number_text
from hvd_rl.learner.learner import Learner
from hvd_rl.learner.stats import ChunkResult
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.runs.metrics import MetricsLog
from hvd_rl.runs.summary_file import Summary
from hvd_rl.training.callbacks import Callbacks
from hvd_rl.training.schedule import Schedule

# Acting overlaps sampling and learning, and `allreduce` is a part of learning. With acting ranks, `acting` is the
# slowest one's time in each round, and `exchanging` is that of sending them weights and taking their rows.
PHASES = (
    "acting",
    "sampling",
    "learning",
    "allreduce",
    "waiting",
    "exchanging",
    "evaluating",
    "checkpointing",
)
_RECENT_EPISODES = 100
_ADVICE_AFTER_SECONDS = 20
_ESTIMATE_AFTER_SECONDS = 2


class _Moment(NamedTuple):
    seconds: float
    env_steps: int
    updates: int


class Reporter:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        learner: Learner,
        coordinator: Coordinator,
        console: Console,
        callbacks: Callbacks,
    ) -> None:
        self.progress = progress
        self._config = config
        self._learner = learner
        self._agent = learner.network.agent
        self._coordinator = coordinator
        self._console = console
        self._callbacks = callbacks
        self._schedule = Schedule(config)
        self._log: MetricsLog | None = None

        # These are saved with a checkpoint.
        self._episode_count = 0
        self.recent_returns: list[float] = []
        self._logged_at = 0  # in the unit of the run's length
        self._seconds_before = 0.0  # spent training before the clock was last started, in all jobs of the run
        self.spent: dict[str, float] = dict.fromkeys(PHASES, 0.0)  # seconds, by phase

        self.has_acting_ranks = False
        self.envs_share_its_core = False
        self.exchanged_bytes: Counter[str] = Counter()  # with those, in this job

        self._clock_started: float | None = None
        self._metric_sums: Counter[str] = Counter()  # over the updates since the last line
        self._new_episodes: list[FinishedEpisode] = []
        self._latest_metrics: dict[str, float] = {}
        self._spent_before_learning: dict[str, float] | None = None
        self._paces_learning = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self._episode_count,
            "recent_returns": self.recent_returns,
            "logged_at": self._logged_at,
            "seconds": self._seconds(),
            "phase_seconds": dict(self.spent),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._episode_count = state["episodes"]
        self.recent_returns = state["recent_returns"]
        self._logged_at = state["logged_at"]
        self._seconds_before = state["seconds"]
        self.spent |= state["phase_seconds"]

    def summary(self) -> Summary:
        return {
            "episodes": self._episode_count,
            "train_return": sum(self.recent_returns) / len(self.recent_returns)
            if self.recent_returns
            else None,
            "seconds": round(self._seconds(), 3),
            "phase_seconds": {phase: round(seconds, 3) for phase, seconds in self.spent.items()},
            **({"exchanged_bytes": dict(self.exchanged_bytes)} if self.has_acting_ranks else {}),
        }

    def start(self, log: MetricsLog | None) -> None:
        """Starts the clock. Only rank 0 has a log."""
        self._log = log
        self._clock_started = time.monotonic()
        self._last_line = self._now()
        self._pace = Pace(self._schedule.position(self.progress))

    def stop_clock(self) -> None:
        self._seconds_before = self._seconds()
        self._clock_started = None

    def _seconds(self) -> float:
        if self._clock_started is None:
            return self._seconds_before
        return self._seconds_before + time.monotonic() - self._clock_started

    def _now(self) -> _Moment:
        return _Moment(self._seconds(), self.progress.env_steps, self.progress.updates)

    @property
    def lines(self) -> int:
        """The number of lines in `metrics.jsonl`, on rank 0."""
        return self._log.lines if self._log else 0

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.spent[phase] += time.monotonic() - began

    def learned(self, result: ChunkResult) -> None:
        self._metric_sums.update(result.metrics)
        self.spent["allreduce"] += result.allreduce_seconds
        if self._spent_before_learning is None:
            self._spent_before_learning = dict(self.spent)

    def collected(self, episodes: list[FinishedEpisode]) -> None:
        self._new_episodes += episodes

    def show(self, show_progress: Callable[[float, str], None]) -> None:
        position = self._schedule.position(self.progress)
        length = self._schedule.length
        if self._spent_before_learning and not self._paces_learning:
            # Neither the warm-up nor the round that compiles says how long the rest will take.
            self._pace = Pace(position)
            self._paces_learning = True
        unit = "steps" if self._config.online else "updates"
        latest = self._latest_metrics
        parts = [f"{position:,}/{length:,} {unit}"]
        if "return" in latest:
            parts.append(f"exploring return {number_text(latest['return'], 4)}")
        if latest.get("epsilon"):  # it is 0 after the warm-up of an agent that explores otherwise
            parts.append(f"epsilon {latest['epsilon']:.3g}")
        if "loss" in latest:
            parts.append(f"loss {number_text(latest['loss'], 3)}")
        if rate := self._pace.rate(position):
            parts.append(f"{rate:,.0f} {unit}/s")
            if self._paces_learning and self._pace.seconds >= _ESTIMATE_AFTER_SECONDS:
                parts.append(f"{clock_text((length - position) / rate)} left")
        show_progress(position / length, "  ".join(parts))

    def is_due(self) -> bool:
        return self._schedule.log_due(self.progress, self._logged_at)

    def log_training(self) -> None:
        """Writes one line of metrics for all that happened since the last. All ranks call it together."""
        config = self._config
        now = self._now()
        seconds = now.seconds - self._last_line.seconds
        steps = now.env_steps - self._last_line.env_steps
        updates = now.updates - self._last_line.updates
        if not steps and not updates:
            return
        self._last_line = now
        self._logged_at = self._schedule.position(self.progress)

        metrics = self._episode_metrics()
        metrics |= {name: total / updates for name, total in self._metric_sums.items()}
        self._metric_sums.clear()
        metrics["learning_rate"] = self._learner.learning_rate
        metrics["updates_per_second"] = updates / seconds
        if updates:
            metrics |= self._agent.round_metrics
        if config.online:
            metrics["steps_per_second"] = steps / seconds
        if config.online and self._agent.epsilon_greedy:
            # On the ladder each env has its own rate, and one step of each shows them all.
            next_steps = now.env_steps + np.arange(config.actors.envs if config.exploration.ladder else 1)
            metrics["epsilon"] = float(self._agent.epsilon(config, next_steps).mean())
        if self._agent.has_target:
            metrics["target_copies"] = self._learner.target_copies
        self._latest_metrics |= metrics

        line = {f"train/{name}": value for name, value in metrics.items()}
        line |= {f"time/{phase}_seconds": round(spent, 3) for phase, spent in self.spent.items()}
        self.write(line)
        self._advise()

    def _episode_metrics(self) -> dict[str, float]:
        """Gathers all ranks' new episodes. They travel as columns, as vector envs may finish thousands in a round."""
        columns_by_rank = self._coordinator.ranks.gather(list(zip(*self._new_episodes, strict=True)))
        self._new_episodes = []
        if not any(columns_by_rank):
            return {}
        steps, scores, lengths, infos = map(np.concatenate, zip(*filter(None, columns_by_rank), strict=True))
        order = steps.argsort()
        self._episode_count += len(order)
        self.recent_returns = (self.recent_returns + scores[order].tolist())[-_RECENT_EPISODES:]
        return {
            "return": float(np.mean(self.recent_returns)),
            "new_return": float(scores[order].mean()),
            "episode_length": float(lengths.mean()),
            "episodes": self._episode_count,
            **info_column_means(infos[order], self._config.env.info_metrics),
        }

    def write(self, metrics: dict[str, Any]) -> None:
        """Adds a line to the log, and notes it for the callbacks. All ranks call it together."""
        now = self._now()
        line = {"env_steps": now.env_steps, "updates": now.updates, "seconds": round(now.seconds, 3)}
        line |= {name: value for name, value in metrics.items() if math.isfinite(value)}

        def append() -> None:
            if self._log:
                self._log.write(self._schedule.position(self.progress), line)

        self._coordinator.run_here(append)
        is_training = any(name.startswith("train/") for name in metrics)
        self._callbacks.note("on_metrics" if is_training else "on_evaluation", line)

    def _advise(self) -> None:
        """Warns once if the learners or the acting ranks have spent much of their time on waiting or exchanging."""
        if self._spent_before_learning is None:
            return
        spent = {phase: self.spent[phase] - self._spent_before_learning[phase] for phase in PHASES}
        total = spent["sampling"] + spent["learning"] + spent["waiting"] + spent["exchanging"]
        if total < _ADVICE_AFTER_SECONDS:
            return
        if spent["allreduce"] > total / 2:
            self._console.warn(
                f"{spent['allreduce'] / total:.0%} of the time goes to the allreduce. {self._allreduce_cure()}",
                once_for="allreduce",
            )
        if spent["waiting"] > total / 2 and self._config.online:
            self._console.warn(
                f"The learner waits for the envs {spent['waiting'] / total:.0%} of the time. {self._waiting_cure()}",
                once_for="waiting",
            )
        if spent["exchanging"] > total / 3:
            self._console.warn(
                f"{spent['exchanging'] / total:.0%} of the time goes to the exchange with the acting ranks. A new run "
                "with a larger train.round_env_steps would send the weights less often.",
                once_for="exchanging",
            )
        elif self.has_acting_ranks and 0 < spent["acting"] < total / 2:
            self._console.warn(
                f"The acting ranks wait for the learners {1 - spent['acting'] / total:.0%} of the time, so more of "
                "them would not help. Raise cluster.learners, or add a GPU.",
                once_for="idle",
            )

    def _allreduce_cure(self) -> str:
        if core_share(self._coordinator.ranks.local_size) < 1:
            return "This host has more ranks than cores, so they wait for each other's turn. Start fewer."
        period = self._config.train.sync_period_updates
        averaging = "a longer" if period > 1 else "periodic averaging, with a"
        return (
            f"Fewer ranks would be faster, or a larger train.batch_size with fewer updates, or {averaging} "
            f"train.sync_period_updates such as {max(2 * period, 32)}."
        )

    def _waiting_cure(self) -> str:
        if self.has_acting_ranks:
            return (
                "More learners would not help. Add acting ranks, or in a new run raise actors.envs if the envs "
                "mostly wait."
            )
        if self.envs_share_its_core:
            return "They share this rank's one core with it, so only more cores would help."
        return (
            "Raise actors.envs and actors.processes, or train.round_env_steps if the envs are uneven; "
            "`hvd-rl check-env` suggests values. With cluster.learners, further hosts can act without learning."
        )
