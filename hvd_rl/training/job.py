"""One job, from set-up to its last round."""

import socket
from typing import Any

from hvd_rl import __version__
from hvd_rl.checkpoints import manifests
from hvd_rl.checkpoints.recovery import Recovery
from hvd_rl.checkpoints.replay_segments import ReplayFiles
from hvd_rl.checkpoints.writing import Checkpoints
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.devices import UNUSED_GPU, UNUSED_GPU_CURE, Placement, misses_a_gpu
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.runs import run_files
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.metrics import MetricsLog
from hvd_rl.runs.policy_file import policy_path
from hvd_rl.training.acting import Acting
from hvd_rl.training.compatibility import require_agreement
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs
from hvd_rl.training.evaluator import Evaluator
from hvd_rl.training.profiling import Profiler
from hvd_rl.training.reducer import Reducer, choose_reducer
from hvd_rl.training.replica import Replica, assemble
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.resuming import resume, start_afresh
from hvd_rl.training.rounds import Rounds
from hvd_rl.training.schedule import Progress, Schedule


class Job:
    """Until `train` is called, nothing in the run folder has changed."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        envs: Envs,
        placement: Placement,
        coordinator: Coordinator,
        console: Console,
    ) -> None:
        self._config, self._folder, self._envs, self._coordinator, self._console = (
            config,
            folder,
            envs,
            coordinator,
            console,
        )
        plan, reducer = (
            DevicePlan.agree(coordinator.ranks, placement),
            choose_reducer(coordinator.ranks, placement),
        )
        self.replica = replica = assemble(config, envs, plan, reducer, coordinator, console)
        require_agreement(coordinator, {"the dataset's fingerprint": replica.fingerprint})
        self._acting = coordinator.each(
            lambda: Acting(config, replica.learner.network, envs, plan, coordinator)
        )
        files = ReplayFiles(folder.checkpoints, replica.source.store, envs.ids, replica.source.priorities)
        self._checkpoints = Checkpoints(config, folder, coordinator, files, replica.capacities)
        self._introduce(replica, placement, reducer)
        recovery = Recovery(folder, coordinator, console.warn)
        self._chosen = chosen = recovery.choose(self._checkpoints)
        self.progress, self._restored = Progress(), 0
        if chosen:
            self.progress, self._restored = resume(
                chosen, config, replica, recovery, self._checkpoints, coordinator, console
            )
        else:
            start_afresh(replica, coordinator)
        self._resumed_from = self.progress.updates
        self._evaluator: Evaluator | None = None

    def _introduce(self, replica: Replica, placement: Placement, reducer: Reducer) -> None:
        config, ranks, schedule = self._config, self._coordinator.ranks, Schedule(self._config)
        weights = sum(int(weight.numpy().size) for weight in replica.learner.network.trainable_weights)
        subject = config.env.factory or config.env.id if config.online else ", ".join(config.dataset.paths)
        steps = f"{schedule.length:,} env steps, " * config.online
        self._console.say(
            f"hvd_rl {__version__}: {config.agent.name} on {subject}, {ranks.size} rank{'s' * (ranks.size > 1)}, "
            f"into {self._folder.path}\n{steps}{schedule.total_updates:,} updates of batch "
            f"{config.train.batch_size:,}, network {replica.learner.network.name} with {weights:,} weights"
        )
        own = (
            f"rank {ranks.rank} on {socket.gethostname()}: {placement.description}, {placement.threads} "
            f"thread{'s' * (placement.threads > 1)}, batch {len(replica.source.samples)}, {replica.holding}"
        )
        self._console.say("\n".join([*ranks.gather(own), reducer.description]).rstrip())
        for host in filter(None, ranks.gather(misses_a_gpu() and socket.gethostname())):
            self._console.warn(f"{host} trains on its CPU: {UNUSED_GPU}. {UNUSED_GPU_CURE}")

    def train(self, *, profile: bool) -> None:
        config, replica, progress, coordinator, console = (
            self._config,
            self.replica,
            self.progress,
            self._coordinator,
            self._console,
        )
        log = coordinator.each(self._open_folder)
        reporter = Reporter(config, progress, replica.learner, coordinator, console, log)
        shared = config, replica, progress, self._envs, self._acting
        self._evaluator = Evaluator(*shared, self._folder, reporter, coordinator, console)
        self._evaluator.recall_best()
        profiler = Profiler(
            self._folder.path / "tensorboard" if profile and coordinator.ranks.rank == 0 else None
        )
        self._checkpoints.restart_clock()
        try:
            Rounds(
                *shared, self._evaluator, self._checkpoints, reporter, profiler, coordinator, console
            ).run()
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
            if self._coordinator.ranks.rank == 0
            else None
        )

    def facts(self) -> dict[str, Any]:
        """For the summary. They need no collective, so a failing rank has them too."""
        progress, evaluator = self.progress, self._evaluator
        return {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "skipped_updates": progress.skipped_updates,
            "episodes": progress.episodes,
            "resumed_from_updates": self._resumed_from,
            "replay_restored": self._restored,
            "best_eval_return": evaluator.best_score if evaluator else None,
            "train_return": sum(progress.recent_returns) / len(progress.recent_returns)
            if progress.episodes
            else None,
            "dataset_fingerprint": self.replica.fingerprint,
            "loading_seconds": round(self.replica.loading_seconds, 3),
            "seconds": round(progress.seconds, 3),
            "phase_seconds": {phase: round(spent, 3) for phase, spent in progress.phase_seconds.items()},
        } | (evaluator.final if evaluator else {})

    def joint_facts(self) -> dict[str, Any]:
        store = self.replica.source.store
        size = sum(array.nbytes for array in store.arrays.values())
        own = [self.replica.learner.weights_sha256(), self._envs.restarts, len(store), size]
        digests, restarts, transitions, sizes = zip(*self._coordinator.ranks.gather(own), strict=True)
        return {
            "weights_sha256": list(digests),
            "target_copies": self.replica.learner.target_copies,
            "actor_restarts": sum(restarts),
            "transitions": list(transitions),
            "store_bytes": list(sizes),
        }
