"""One job, from set-up to its last round."""

import socket
from typing import Any

from hvd_rl import __version__
from hvd_rl.cluster.devices import Placement
from hvd_rl.config.settings import Config
from hvd_rl.training import manifests, run_files
from hvd_rl.training.acting import Acting
from hvd_rl.training.admission import require_agreement
from hvd_rl.training.assembly import Parts, assemble
from hvd_rl.training.checkpoints import Checkpoints
from hvd_rl.training.console import Console
from hvd_rl.training.envs import Envs
from hvd_rl.training.judging import Judge
from hvd_rl.training.metrics import MetricsLog
from hvd_rl.training.policy_file import policy_path
from hvd_rl.training.profiling import Profiler
from hvd_rl.training.recovery import Recovery
from hvd_rl.training.replay_segments import ReplayFiles
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.resuming import resume, start_afresh
from hvd_rl.training.rounds import Rounds
from hvd_rl.training.run_folder import RunFolder
from hvd_rl.training.schedule import Progress, Schedule
from hvd_rl.training.team import Team


class Job:
    """Until `train` is called, nothing in the run folder has changed."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        envs: Envs,
        placement: Placement,
        team: Team,
        console: Console,
    ) -> None:
        self._config, self._folder, self._envs, self._team, self._console = (
            config,
            folder,
            envs,
            team,
            console,
        )
        self.parts = parts = assemble(config, envs, team, console)
        require_agreement(team, {"the dataset's fingerprint": parts.fingerprint})
        self._acting = team.each(lambda: Acting(config, parts.learner.network, envs, placement, team))
        files = ReplayFiles(folder.checkpoints, parts.source.store, envs.ids, parts.source.priorities)
        self._checkpoints = Checkpoints(config, folder, team, files, parts.capacities)
        self._introduce(parts, placement)
        recovery = Recovery(folder, team, console.warn)
        self._chosen = chosen = recovery.choose(self._checkpoints)
        self.progress, self._restored = Progress(), 0
        if chosen:
            self.progress, self._restored = resume(
                chosen, config, parts, recovery, self._checkpoints, team, console
            )
        else:
            start_afresh(parts, team)
        self._resumed_from = self.progress.updates
        self._judge: Judge | None = None

    def _introduce(self, parts: Parts, placement: Placement) -> None:
        config, ranks, schedule = self._config, self._team.ranks, Schedule(self._config)
        weights = sum(int(weight.numpy().size) for weight in parts.learner.network.trainable_weights)
        subject = config.env.factory or config.env.id if config.online else ", ".join(config.dataset.paths)
        steps = f"{schedule.length:,} env steps, " * config.online
        self._console.say(
            f"hvd_rl {__version__}: {config.agent.name} on {subject}, {ranks.size} rank{'s' * (ranks.size > 1)}, "
            f"into {self._folder.path}\n{steps}{schedule.total_updates:,} updates of batch "
            f"{config.train.batch_size:,}, network {parts.learner.network.name} with {weights:,} weights"
        )
        own = (
            f"rank {ranks.rank} on {socket.gethostname()}: {placement.description}, {placement.threads} "
            f"thread{'s' * (placement.threads > 1)}, batch {len(parts.source.samples)}, {parts.holding}"
        )
        reduction = [f"allreduce: {ranks.choose_reduction(placement)}"] * (ranks.size > 1)
        self._console.say("\n".join([*ranks.gather(own), *reduction]))

    def train(self, *, profile: bool) -> None:
        config, parts, progress, team, console = (
            self._config,
            self.parts,
            self.progress,
            self._team,
            self._console,
        )
        log = team.each(self._open_folder)
        reporter = Reporter(config, progress, parts.learner, team, console, log)
        shared = config, parts, progress, self._envs, self._acting
        self._judge = Judge(*shared, self._folder, reporter, team, console)
        self._judge.recall_best()
        profiler = Profiler(self._folder.path / "tensorboard" if profile and team.ranks.rank == 0 else None)
        self._checkpoints.restart_clock()
        try:
            Rounds(*shared, self._judge, self._checkpoints, reporter, profiler, team, console).run()
        finally:
            reporter.tick()

    def _open_folder(self) -> MetricsLog | None:
        run, manifest = self._folder.path, self._chosen.manifest if self._chosen else {}
        if self._folder.owner:
            run_files.write_config(run, self._config)
            (run / "summary.json").unlink(missing_ok=True)
            manifests.set_aside_after(self._folder.checkpoints, manifest.get("number", 0))
            if not manifest:  # left by a job that died before its first checkpoint
                for file in [
                    policy_path(run),
                    policy_path(run, best=True),
                    *run.glob("tensorboard/events.out.*"),
                ]:
                    file.unlink(missing_ok=True)
        position = Schedule(self._config).position(self.progress)
        return (
            MetricsLog(run, manifest.get("metrics_lines", 0), position)
            if self._team.ranks.rank == 0
            else None
        )

    def facts(self) -> dict[str, Any]:
        """For the summary. They need no collective, so a failing rank has them too."""
        progress, judge = self.progress, self._judge
        return {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "skipped_updates": progress.skipped_updates,
            "episodes": progress.episodes,
            "resumed_from_updates": self._resumed_from,
            "replay_restored": self._restored,
            "best_eval_return": judge.best_score if judge else None,
            "train_return": sum(progress.recent_returns) / len(progress.recent_returns)
            if progress.episodes
            else None,
            "dataset_fingerprint": self.parts.fingerprint,
            "loading_seconds": round(self.parts.loading_seconds, 3),
            "seconds": round(progress.seconds, 3),
            "phase_seconds": {phase: round(spent, 3) for phase, spent in progress.phase_seconds.items()},
        } | (judge.final if judge else {})

    def joint_facts(self) -> dict[str, Any]:
        store = self.parts.source.store
        size = sum(array.nbytes for array in store.arrays.values())
        own = [self.parts.learner.weights_sha256(), self._envs.restarts, len(store), size]
        digests, restarts, transitions, sizes = zip(*self._team.ranks.gather(own), strict=True)
        return {
            "weights_sha256": list(digests),
            "target_copies": self.parts.learner.target_copies,
            "actor_restarts": sum(restarts),
            "transitions": list(transitions),
            "store_bytes": list(sizes),
        }
