"""A run's evaluations, and the policies that it keeps: the latest and the best."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvd_rl.actors.scores import episode_statistics
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.ope.policy_selection import PolicySelector
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy, write_policy
from hvd_rl.training.acting import Acting
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState


@dataclass
class Evaluator:
    config: Config
    replica: TrainerState
    progress: Progress
    acting: Acting
    folder: RunFolder
    reporter: Reporter
    coordinator: Coordinator
    console: Console
    code: dict[str, str]  # the digests that its policies are saved with
    best_score: float | None = None
    final: dict[str, Any] = field(default_factory=dict)  # the latest, for the summary

    def __post_init__(self) -> None:
        validation = self.replica.validation
        held_out = validation.held_out if validation else None
        self._picker = PolicySelector(self.config, self.replica.learner.network, held_out, self.coordinator)

    def recall_best(self) -> None:
        """The file is the record: it may be newer than the checkpoint."""
        if self.progress.updates:
            self._picker.recall(policy_path(self.folder.path))
        with contextlib.suppress(InputError):
            best = read_policy(policy_path(self.folder.path, best=True))
            same_env = all(
                best.code.get(key, own) == own for key, own in self.code.items() if key.startswith("env.")
            )
            self.best_score = best.score if same_env else None  # another env's scores do not compare

    def evaluate(self, *, final: bool = False) -> None:
        with self.reporter.timing("evaluating"):
            latest = self._picker.consider(self.progress.updates)
            with self._picker.holding(self._picker.best if final else latest):
                played, scores = self._play()
            with self._picker.holding(latest):
                validated = self._validate()
        if latest:
            self.save_policy()
        self.progress.evaluated_at = position = Schedule(self.config).position(self.progress)
        self.final = {"eval_return": played.get("return"), "eval_returns": scores, "validation": validated}
        if best := self._picker.best:
            self.final["picked"] = best.facts
        values = {f"eval/{k}": v for k, v in played.items()} | {
            f"validation/{k}": v for k, v in validated.items()
        }
        if final and played:
            self._warn_of_a_poor_greedy_policy(played["return"])
        if not values:
            return
        self.reporter.write(values)
        words = [f"{name.replace('_', ' ')} {value:.3g}" for name, value in validated.items()]
        if played:
            capped = f", {played['capped']} cut at evaluation.max_episode_steps" if played["capped"] else ""
            words.insert(
                0,
                f"return {played['return']:.5g} ± {played['return_std']:.3g} ({len(scores)} episodes{capped})",
            )
        where = f"at {position:,} {'steps' if self.config.online else 'updates'}"
        self.console.say(f"{'final evaluation' if final else 'evaluation'} {where}: {', '.join(words)}")
        if final and (text := self._picker.describe()):
            self.console.say(text)

    def _warn_of_a_poor_greedy_policy(self, score: float) -> None:
        config, recent = self.config, self.progress.recent_returns
        could_sample = "evaluation.sample" in self.replica.learner.network.agent.used_keys(config)
        if could_sample and not config.evaluation.sample and recent and score < np.quantile(recent, 0.1):
            self.console.warn(
                f"The likeliest actions score {score:.4g}, and the sampled ones of training {np.mean(recent):.4g}. To "
                "sample, evaluate with evaluation.sample=true, and call act with deterministic=False."
            )

    @property
    def _plays(self) -> bool:
        return bool(self.config.env.given and self.config.evaluation.episodes)

    def _play(self) -> tuple[dict[str, float], list[float]]:
        if not self._plays:
            return {}, []
        episodes = self.acting.play()
        played = episode_statistics(episodes, self.config.env.info_metrics)
        better = self.best_score is None or played["return"] >= self.best_score
        self.best_score = played["return"] if better else self.best_score
        self.coordinator.each(lambda: self._write(best=True) if better else None)
        return played, [episode.score for episode in episodes]

    def _validate(self) -> dict[str, float]:
        validation = self.replica.validation
        measured = validation.measure() if validation else {}
        if validation and (warning := validation.warning(measured)):
            self.console.warn(warning, once_for="diverging")
        return measured

    def save_policy(self) -> None:
        with self._picker.holding(self._picker.best):
            self.coordinator.each(lambda: self._write(best=False))
            if self._picker.best and not self._plays:
                self.coordinator.each(lambda: self._write(best=True))

    def _write(self, *, best: bool) -> None:
        if self.folder.owner:
            replica, score = self.replica, self.best_score if best else None
            picked = self._picker.held.facts if self._picker.held else None
            policy = PolicyFile(
                replica.task,
                replica.frame_stack,
                replica.learner.network.arrays(),
                picked["updates"] if picked else self.progress.updates,
                score,
                self.code,
                picked,
            )
            write_policy(policy_path(self.folder.path, best=best), policy)
