"""A run's evaluations, and the two policies that it keeps: the latest and the best."""

from typing import Any

import numpy as np

from hvd_rl.actors.evaluation import PlayedEpisode
from hvd_rl.actors.games.evaluation import count_matches, match_lines, match_shares
from hvd_rl.actors.scores import episode_statistics, scored
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, number_text, spread_text
from hvd_rl.errors import InputError
from hvd_rl.ope.policy_selection import PolicySelector
from hvd_rl.runs.checkpoints.manifests import Change
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy, write_policy
from hvd_rl.runs.resume.changes import env_changed_since
from hvd_rl.runs.summary_file import Summary, read_summary
from hvd_rl.serving.feature_ranges import ranges_to_keep
from hvd_rl.training.acting import ActingBesideLearning
from hvd_rl.training.acting_ranks.learner_side import ActingRanks
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState


class Evaluator:
    """All ranks make every call together, except `summary`."""

    def __init__(
        self,
        config: Config,
        state: TrainerState,
        acting: ActingBesideLearning | ActingRanks,
        folder: RunFolder,
        reporter: Reporter,
        coordinator: Coordinator,
        console: Console,
        code_digests: dict[str, str],
    ) -> None:
        self._config = config
        self._state = state
        self._acting = acting
        self._folder = folder
        self._reporter = reporter
        self._coordinator = coordinator
        self._console = console
        self._code_digests = code_digests
        self._progress = reporter.progress
        self._schedule = Schedule(config)
        self._plays = config.env.given and config.evaluation.episodes > 0
        held_out = state.validation.held_out if state.validation else None
        self._selector = PolicySelector(config, state.learner.network, held_out, coordinator)
        buffer = state.sampler.buffer
        self._feature_ranges = ranges_to_keep(config, state.task.observation, buffer, coordinator.ranks)

        self.evaluated_at = 0  # in the unit of the run's length
        self._latest: Summary = {}  # the latest evaluation, as the summary has it
        self._best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated_at": self.evaluated_at, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluated_at = state["evaluated_at"]
        self._latest = state["latest"]

    # An evaluation may come after the checkpoint that a job resumes from. Its results are in the files that it wrote,
    # and taking the checkpoint's word instead would let a worse policy overwrite a better one.

    def recall_policies(self, changes: list[Change]) -> None:
        """Takes the best score from `best_policy.npz`, and an offline run's pick from `policy.npz`."""
        if self._progress.updates:
            self._selector.recall(policy_path(self._folder.path))
        try:
            best = read_policy(policy_path(self._folder.path, best=True))
        except InputError:
            return
        if not env_changed_since(best.updates, changes):  # or the scores do not compare
            self._best_score = best.score

    def recall_final_evaluation(self) -> None:
        """Takes a finished run's final evaluation from `summary.json`, when that run is made longer."""
        summary = self._coordinator.ranks.gather(read_summary(self._folder.path))[0]
        if not summary or summary["status"] != "finished":
            return
        if (summary["env_steps"], summary["updates"]) == (self._progress.env_steps, self._progress.updates):
            results = {key: summary.get(key) for key in ("eval_return", "eval_returns", "validation")}
            if "matches" in summary:
                results["matches"] = summary["matches"]
            self._latest = results | self._where()

    def summary(self) -> Summary:
        return {"best_eval_return": self._best_score} | self._latest

    def is_due(self) -> bool:
        return self._schedule.evaluation_due(self._progress, self.evaluated_at)

    @property
    def reached_goal(self) -> bool:
        """Whether the latest evaluation reached `train.stop_at_return`."""
        goal = self._config.train.stop_at_return
        score = self._latest.get("eval_return")
        return goal is not None and score is not None and score >= goal

    def evaluate(self, *, final: bool = False) -> None:
        """Plays episodes in the env and validates on held-out ones, as far as the run has either."""
        selector = self._selector
        with self._reporter.timing("evaluating"):
            latest_pick = selector.consider(self._progress.updates)
            with selector.holding(selector.best if final else latest_pick):
                played, episodes = self._play()
            with selector.holding(latest_pick):
                validated = self._validate()
        if latest_pick:
            self.save_policy()

        self.evaluated_at = self._schedule.position(self._progress)
        scores = [episode.score for episode in scored(episodes)]
        self._latest = {"eval_return": played.get("return"), "eval_returns": scores, "validation": validated}
        if matches := count_matches(episodes):
            self._latest["matches"] = matches
        if selector.best:
            self._latest["picked"] = selector.best.record
        self._latest |= self._where()

        if final and played:
            self._warn_of_a_poor_greedy_policy(played["return"])
        if played or validated:
            metrics = {f"eval/{name}": value for name, value in (played | match_shares(matches)).items()}
            metrics |= {f"validation/{name}": value for name, value in validated.items()}
            self._reporter.write(metrics)
            self._say(played, len(scores), validated, final=final)
            for line in match_lines(matches):
                self._console.say(f"  {line}")

    def save_policy(self) -> None:
        """Writes `policy.npz`. Without an env to score policies in, the picked one is also the best."""
        with self._selector.holding(self._selector.best):
            self._coordinator.run_here(lambda: self._write_policy(best=False))
            if self._selector.best and not self._plays:
                self._coordinator.run_here(lambda: self._write_policy(best=True))

    def _where(self) -> Summary:
        return {"eval_env_steps": self._progress.env_steps, "eval_updates": self._progress.updates}

    def _play(self) -> tuple[dict[str, float], list[PlayedEpisode]]:
        """Returns the episodes' statistics and the episodes, and keeps the policy if it is the best so far."""
        if not self._plays:
            return {}, []
        episodes = self._acting.play(self._state.snapshot_pool.snapshots)
        statistics = episode_statistics(episodes, self._config.env.info_metrics)
        is_best = self._best_score is None or statistics["return"] >= self._best_score
        if is_best:
            self._best_score = statistics["return"]

        def keep_if_best() -> (
            None
        ):  # every rank takes part, though only a folder's owner knows its best score
            if is_best:
                self._write_policy(best=True)

        self._coordinator.run_here(keep_if_best)
        return statistics, episodes

    def _validate(self) -> dict[str, float]:
        validation = self._state.validation
        if validation is None:
            return {}
        measured = validation.measure()
        if warning := validation.warning(measured):
            self._console.warn(warning, once_for="diverging")
        return measured

    def _write_policy(self, *, best: bool) -> None:
        if not self._folder.is_owner:
            return
        picked = self._selector.held.record if self._selector.held else None
        policy = PolicyFile(
            task=self._state.task,
            frame_stack=self._state.frame_stack,
            weights=self._state.learner.policy_network(online=self._config.online).state_dict(),
            updates=picked["updates"] if picked else self._progress.updates,
            score=self._best_score if best else None,
            code=self._code_digests,
            picked=picked,
            feature_ranges=self._feature_ranges,
            log_columns=self._state.log_columns,
            snapshots=self._state.snapshot_pool.snapshots,
        )
        write_policy(policy_path(self._folder.path, best=best), policy)

    def _say(
        self, played: dict[str, float], episodes: int, validated: dict[str, float], *, final: bool
    ) -> None:
        results = []
        if played:
            capped = f", {played['capped']} cut at evaluation.max_episode_steps" if played["capped"] else ""
            spread = spread_text(played["return"], played["return_std"])
            results.append(f"return {spread} over {episodes} episodes{capped}")
        results += [f"{name.replace('_', ' ')} {number_text(value, 3)}" for name, value in validated.items()]
        title = "final evaluation" if final else "evaluation"
        unit = "steps" if self._config.online else "updates"
        self._console.say(f"{title} at {self.evaluated_at:,} {unit}: {', '.join(results)}")
        if final and (pick := self._selector.describe()):
            self._console.say(pick)

    def _warn_of_a_poor_greedy_policy(self, score: float) -> None:
        recent = self._reporter.recent_returns
        could_sample = self._state.learner.network.agent.can_sample and not self._config.evaluation.sample
        if could_sample and recent and score < np.quantile(recent, 0.1):
            self._console.warn(
                f"The likeliest actions score {number_text(score, 4)}, and the sampled ones of training "
                f"{number_text(float(np.mean(recent)), 4)}. To sample, evaluate with evaluation.sample=true, and "
                "call act with deterministic=False."
            )
