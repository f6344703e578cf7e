"""Builds one rank's part of an experiment: its task, its store, its learner and its source of batches."""

import socket
from dataclasses import dataclass
from pathlib import Path

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import free_memory_bytes
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, bytes_text
from hvd_rl.errors import InputError
from hvd_rl.experience.feed import Feed
from hvd_rl.experience.mirror import Mirror
from hvd_rl.experience.offline_data import OfflineData
from hvd_rl.experience.replay import Replay
from hvd_rl.experience.rollouts import Rollouts, rollout_capacity
from hvd_rl.experience.statistics import ObservationStatistics
from hvd_rl.experience.store import Store
from hvd_rl.experience.task_matching import describe_actions
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.specs.rows import row_bytes, row_columns
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs
from hvd_rl.training.learner import Learner
from hvd_rl.training.reducer import Reducer
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.task_setup import settle_task
from hvd_rl.training.validation import Validation

_PRIORITY_BYTES = 5  # a row's leaf and its share of the tree
_USABLE_MEMORY = 0.95


@dataclass
class Replica:
    task: TaskSpec
    frame_stack: int
    learner: Learner
    source: Replay | Rollouts
    feed: Feed
    statistics: ObservationStatistics
    capacities: list[int]  # of the rings of all the job's envs
    validation: Validation | None
    fingerprint: str | None  # of the dataset
    loading_seconds: float
    holding: str  # what this rank's store holds, in words


def assemble(
    config: Config, envs: Envs, plan: DevicePlan, reducer: Reducer, coordinator: Coordinator, console: Console
) -> Replica:
    ranks, agent, total_updates = coordinator.ranks, config.agent, Schedule(config).total_updates
    coordinator.each(lambda: plan.require_wanted_gpu(config))
    start = coordinator.each(lambda: _starting_policy(config, ranks.size))
    env = envs.describe(coordinator)
    task = env[0] if env else None
    if task and not task.action.discrete and not agent.actor_critic:
        coordinator.fail(
            InputError(
                f"{config.place('env.factory' if config.env.factory else 'env.id')}: the env has "
                f"{describe_actions(task.action)}, and {agent.name} needs Discrete ones. Use a ppo preset, such "
                "as pendulum-ppo, or wrap the env so that it takes one of a few actions."
            )
        )
    task, frame_stack, data = settle_task(config, env, coordinator, console, start)
    envs.prepare(frame_stack)
    learner = coordinator.each(
        lambda: _learner(config, task, frame_stack, total_updates, plan, reducer, start)
    )
    statistics, validation, capacities = ObservationStatistics(learner.network, ranks), None, []
    if config.online:
        capacities = _capacities(config, frame_stack)
        store, holding = _online_store(
            config, task, frame_stack, capacities[envs.ids.start : envs.ids.stop], data, coordinator
        )
    else:
        assert data is not None
        store, held_out = data.split(frame_stack, config.dataset.validation_fraction, coordinator)
        validation = Validation(config, learner.network, store, held_out, coordinator)
        size = bytes_text(sum(array.nbytes for array in data.shard.arrays.values()))
        holding = f"{len(store):,} transitions and {len(held_out or ()):,} held out, {size} "
        holding += "memory-mapped" if data.shard.on_disk else "in memory"
    if data and learner.network.standardizers:
        statistics.observe(store.arrays, store.usable_slots() - 1)
    feed = coordinator.each(
        lambda: make_feed(config, store, task, Schedule(config).round_updates, plan, ranks)
    )
    holding += ", mirrored on the GPU" * bool(feed.mirror)
    source: Replay | Rollouts = (
        Rollouts(store, config, envs.ids, learner.target, ranks, feed.observations)
        if agent.replay_free
        else Replay(store, config, total_updates, ranks)
    )
    fingerprint, seconds = (data.dataset.fingerprint, data.loading_seconds) if data else (None, 0)
    return Replica(
        task,
        frame_stack,
        learner,
        source,
        feed,
        statistics,
        capacities,
        validation,
        fingerprint,
        seconds,
        holding,
    )


def make_feed(
    config: Config, store: Store, task: TaskSpec, round_updates: int, plan: DevicePlan, ranks: Ranks
) -> Feed:
    names = [field.name for field in task.observation.fields]
    mirrored = plan.mirrors(config, sum(store.arrays[name].nbytes for name in names))
    mirror = Mirror(store, names, plan.device) if mirrored else None
    return Feed(store, task.observation, round_updates, ranks, plan.device, mirror)


def _starting_policy(config: Config, ranks: int) -> PolicyFile | None:
    if not config.online and not config.dataset.paths:
        raise InputError("dataset.path: an offline run needs data. Add dataset.path=FILE_OR_FOLDER.")
    if config.train.batch_size < ranks:
        place = config.place("train.batch_size")
        raise InputError(f"{place}: {config.train.batch_size} samples cannot be shared among {ranks} ranks.")
    run = config.agent.initial_weights
    return None if run is None else read_policy(policy_path(Path(run)))


def _learner(
    config: Config,
    task: TaskSpec,
    frame_stack: int,
    total_updates: int,
    plan: DevicePlan,
    reducer: Reducer,
    start: PolicyFile | None,
) -> Learner:
    learner = Learner(config, task, frame_stack, total_updates, plan, reducer)
    if start:
        for network in (learner.network, learner.target):
            network.load(start.weights, f"agent.initial_weights: {config.agent.initial_weights}")
    return learner


def _capacities(config: Config, frame_stack: int) -> list[int]:
    envs = config.actors.envs
    if config.agent.replay_free:
        return [rollout_capacity(config, frame_stack)] * envs
    return [len(share(config.replay.capacity, envs, env)) for env in range(envs)]


def _online_store(
    config: Config,
    task: TaskSpec,
    frame_stack: int,
    capacities: list[int],
    data: OfflineData | None,
    coordinator: Coordinator,
) -> tuple[Store, str]:
    columns = row_columns(task, log_prob=config.agent.replay_free)
    each, extra = row_bytes(columns) + _PRIORITY_BYTES * config.replay.prioritized, data.rows if data else 0
    _require_memory(config, sum(capacities) * each, extra * each, coordinator)
    streams = capacities + [max(extra, 1)] * (data is not None)
    store = coordinator.each(lambda: Store.empty(columns, streams, frame_stack, task.action.count))
    if data:
        coordinator.together(lambda: data.copy_into(store, len(capacities)))
    kind = "rollout buffer" if config.agent.replay_free else "replay"
    holding = f"{len(capacities)} envs, {kind} of {sum(capacities):,} steps"
    holding += f" and {len(store):,} from the dataset" * (data is not None)
    return store, f"{holding} ({bytes_text(sum(streams) * each)})"


def _require_memory(config: Config, replay_bytes: int, dataset_bytes: int, coordinator: Coordinator) -> None:
    """Checked before anything is allocated: pages are only touched as the replay fills, hours later."""
    reports = coordinator.ranks.gather(
        [socket.gethostname(), replay_bytes, dataset_bytes, free_memory_bytes()]
    )
    for host in dict.fromkeys(report[0] for report in reports):
        _, replays, datasets, frees = zip(*(report for report in reports if report[0] == host), strict=True)
        free = min(frees) * _USABLE_MEMORY
        if sum(replays) + sum(datasets) <= free:
            continue
        key = "train.round_env_steps" if config.agent.replay_free else "replay.capacity"
        steps = config.train.round_env_steps if config.agent.replay_free else config.replay.capacity
        fits = int(steps * (free - sum(datasets)) / sum(replays))
        rounded = fits - fits % 10 ** max(len(str(fits)) - 2, 0)
        cure = f"Use at most {rounded:,}" if fits > 0 else "Lower dataset.fraction"
        coordinator.fail(
            InputError(
                f"{config.place(key)}: {steps:,} steps{' and the dataset' * any(datasets)} need "
                f"{bytes_text(sum(replays) + sum(datasets))} on {host}, which has {bytes_text(min(frees))} free."
                f"\n{cure}, or add hosts."
            )
        )
