"""Puts a checkpoint's state back, after making sure that it belongs to this experiment."""

import copy
from pathlib import Path

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import pack, unpack
from hvd_rl.runs.checkpoints.manifests import Manifest, Progress, folder_name
from hvd_rl.runs.checkpoints.recovery import Candidate, Recovery
from hvd_rl.runs.checkpoints.writing import Checkpoints
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.compatibility import require_length, require_same_data
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState


def start_afresh(replica: TrainerState, coordinator: Coordinator) -> None:
    """A user's network may ignore the seed, so every rank takes rank 0's weights."""
    if coordinator.ranks.size > 1:
        replica.learner.restore(unpack(coordinator.ranks.broadcast(pack(replica.learner.state()))), "rank 0")


def resume(
    chosen: Candidate,
    config: Config,
    replica: TrainerState,
    recovery: Recovery,
    checkpoints: Checkpoints,
    coordinator: Coordinator,
    console: Console,
) -> tuple[Progress, int]:
    """The counters, and the number of transitions that came back."""
    manifest, run = chosen.manifest, recovery.run
    progress, name = copy.deepcopy(manifest.progress), f"checkpoints/{folder_name(manifest.number)}"
    coordinator.each(lambda: _require_same_run(run, manifest, config, replica, progress))
    coordinator.each(lambda: replica.learner.restore(chosen.learner, str(run / name)))
    replica.statistics.load_json(manifest.statistics)
    if replica.rewards and manifest.return_statistics:
        replica.rewards.load_json(manifest.return_statistics)
    fixed = sum(coordinator.ranks.gather(len(replica.sampler.buffer)))  # a dataset's
    recovery.load_replay(manifest, checkpoints)
    held = sum(coordinator.ranks.gather(len(replica.sampler.buffer)))
    restored = held - fixed
    steps = f"{progress.env_steps:,} steps, " * config.online
    replay = f", {restored:,} transitions of replay" * config.online
    console.say(
        f"resumed from {name} (world size {manifest.world_size}): {steps}{progress.updates:,} updates{replay}"
    )
    if setback := replica.sampler.setback(manifest.transitions, held, manifest.replay_complete):
        progress.skipped_updates += len(Schedule(config).next_updates(progress)) * setback.skips_round
        if setback.pause_steps:
            progress.refill_until = max(progress.refill_until, progress.env_steps + setback.pause_steps)
        console.warn(setback.warning)
    replica.learner.skip_to(progress.skipped_updates)
    replica.learner.count_as(progress.updates)
    return progress, restored


def _require_same_run(
    run: Path, manifest: Manifest, config: Config, replica: TrainerState, progress: Progress
) -> None:
    require_length(run, config, Schedule(config).position(progress))
    require_same_data(run, config, replica.dataset, manifest.dataset_fingerprint)
    before = TaskSpec.from_json(manifest.task)
    if (before, manifest.frame_stack) != (replica.task, replica.frame_stack):
        raise InputError(
            f"{run}: the env's spaces have changed. It was trained on {before.observation.describe()} with "
            f"{before.action.count} actions, and now gets {replica.task.observation.describe()} with "
            f"{replica.task.action.count}."
        )
