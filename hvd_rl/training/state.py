"""One rank's part of an experiment: its task, its store, its learner and its source of batches."""

from dataclasses import replace
from pathlib import Path

from hvd_rl.agents.agent import Agent, make_agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, bytes_text
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.task_matching import describe_actions, presets_for
from hvd_rl.errors import InputError
from hvd_rl.learner.strategy import Strategy
from hvd_rl.networks.network import Network
from hvd_rl.networks.statistics import ObservationStatistics
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.replay.reward_normalizer import RewardNormalizer
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.compatibility import warm_start_warnings
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs
from hvd_rl.training.online_buffer import online_buffer
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.task_setup import settle_task
from hvd_rl.training.validation import Validation

_QUANTITY = box_action([1])
_AS_QUANTITIES = "If they are quantities, such as prices, set dataset.continuous_actions=true."


class TrainerState:
    def __init__(
        self,
        config: Config,
        envs: Envs,
        plan: DevicePlan,
        strategy: Strategy,
        coordinator: Coordinator,
        console: Console,
        resumed: Manifest | None,
    ) -> None:
        """`resumed` is the newest checkpoint of the run that goes on."""
        ranks, agent, schedule = coordinator.ranks, make_agent(config.agent), Schedule(config)
        coordinator.each(lambda: plan.require_wanted_devices(config))
        start = coordinator.each(lambda: _starting_policy(config, ranks.size, resumed))
        self.initial_weights_sha256 = (
            resumed.initial_weights_sha256 if resumed else start.digest if start else None
        )
        stored = TaskSpec.from_json(resumed.task) if resumed else None
        for text in warm_start_warnings(config, start, resumed) if start else ():
            console.warn(text)
        env = envs.describe(coordinator)
        envs.pass_on_warnings(coordinator, console)
        source = "env.factory" if config.env.factory else "env.id"
        coordinator.each(lambda: _require_actions(config, agent, env[0], source) if env else None)
        if env and config.online and (caution := agent._action_caution(env[0].action)):
            console.warn(f"{config.place(source)}: {caution}")
        task, self.frame_stack, data = settle_task(config, env, coordinator, console, start, stored)
        coordinator.each(lambda: _require_actions(config, agent, task, "dataset.path"))
        if not env and _may_be_quantities(config, task) and agent.takes(_QUANTITY):
            choices = f"the table's whole numbers are taken as {task.action.count:,} unrelated actions"
            console.warn(f"{config.place('dataset.path')}: {choices}. {_AS_QUANTITIES}")
        self.task = task
        plan.fit_threads(config, task, self.frame_stack)
        envs.prepare(self.frame_stack, agent.state_size)

        def inherit(network: Network) -> None:
            if start and not resumed:
                place = f"agent.initial_weights: {config.agent.initial_weights}"
                network.agent.warm_start(network, start.weights, place)

        def first_network() -> Network:
            network = agent.network(task, self.frame_stack, int(seeds(config.seed, "weights")[0]))
            inherit(network)
            return network

        self.learner = coordinator.each(
            lambda: strategy.learner(first_network, config.optimizer, schedule.total_updates, config.seed)
        )
        for text in self.learner.review_own_code(ranks if strategy.splits_batches else None):
            console.warn(text)
        self.statistics = ObservationStatistics(self.learner.network, ranks)
        self.validation: Validation | None = None
        self.capacities = (
            agent.sampler.capacities(config, self.frame_stack) if config.online else []
        )  # of all envs
        if config.online:
            own = self.capacities[envs.ids.start : envs.ids.stop]
            buffer, self.holding = online_buffer(
                config, agent, task, self.frame_stack, own, data, coordinator
            )
        else:
            assert data is not None
            buffer = self._offline_store(config, data, coordinator)
            networks = [self.learner.network, self.learner.target]
            networks[0].agent.fit_to_data(networks, buffer, ranks)
            for network in networks:  # the data sets only what the starting policy lacks
                inherit(network)
        normalizes = config.online and config.agent.normalize_rewards
        self.rewards = RewardNormalizer(buffer, config.agent.gamma, ranks) if normalizes else None
        if data and self.learner.network.standardizers:
            self.statistics.observe(buffer.arrays, buffer.usable_slots() - 1)
        # Without its parts, which may hold a whole table.
        self.dataset = replace(data.dataset, parts=()) if data else None
        self.loading_seconds = data.loading_seconds if data else 0
        period = strategy.chunk_period(schedule.round_updates)
        self.pipeline = coordinator.each(lambda: plan.pipeline(config, buffer, task, period, ranks))
        self.holding += ", mirrored on the GPU" * bool(self.pipeline.device_cache)
        self.sampler = agent.make_sampler(
            buffer,
            config,
            ranks,
            schedule.total_updates,
            envs.ids,
            self.learner.target,
            self.pipeline.observations,
        )
        plan.require_shareable_batch(config, self.sampler.batch_size, self.sampler.sample_steps(config))
        self.update_loop = strategy.update_loop(self.learner, self.sampler.samples, self.sampler.batch_size)

    @property
    def fingerprint(self) -> str | None:
        return self.dataset.fingerprint if self.dataset else None

    def _offline_store(self, config: Config, data: OfflineData, coordinator: Coordinator) -> ReplayBuffer:
        buffer, held_out = data.split(self.frame_stack, config.dataset.validation_fraction, coordinator)
        self.validation = Validation(config, self.learner.network, buffer, held_out, coordinator)
        size = bytes_text(sum(array.nbytes for array in data.shard.arrays.values()))
        self.holding = f"{len(buffer):,} transitions and {len(held_out or ()):,} held out, {size} "
        self.holding += "memory-mapped" if data.shard.on_disk else "in memory"
        return buffer


def _require_actions(config: Config, agent: Agent, task: TaskSpec, source: str) -> None:
    if agent.takes(task.action):
        return
    preset = presets_for(task.action, online=config.online)
    other = ", or wrap the env in a few Discrete actions" * (config.online and not task.action.discrete)
    cure = f"Use the preset {preset}{other}."
    if source == "dataset.path" and _may_be_quantities(config, task) and agent.takes(_QUANTITY):
        cure = f"{_AS_QUANTITIES} Otherwise use the preset {preset}."
    raise InputError(
        f"{config.place(source)}: the {'log' if source == 'dataset.path' else 'env'} has "
        f"{describe_actions(task.action)}, which {config.agent.name} does not take. {cure}"
    )


def _may_be_quantities(config: Config, task: TaskSpec) -> bool:
    """A table's whole numbers, which nothing shows to be choices."""
    action, stated = task.action, config.dataset.action_count or task.masked
    numbered = action.discrete and not action.labels and action.count > 2
    return bool(task.observation.features) and numbered and not stated


def _starting_policy(config: Config, ranks: int, resumed: Manifest | None) -> PolicyFile | None:
    if not config.online and not config.dataset.paths:
        raise InputError("dataset.path: an offline run needs data. Add dataset.path=FILE_OR_FOLDER.")
    if config.train.batch_size < ranks:
        place = config.place("train.batch_size")
        raise InputError(f"{place}: {config.train.batch_size} samples cannot be shared among {ranks} ranks.")
    run = config.agent.initial_weights
    if run and resumed:  # the checkpoint has all that came from there, and that folder may be gone
        return PolicyFile(TaskSpec.from_json(resumed.task), resumed.frame_stack, [], 0)
    return (
        None
        if run is None
        else read_policy(policy_path(Path(run), best=config.agent.initial_policy == "best"))
    )
