"""One rank's part of an experiment: its task, its replay buffer, its learner and its source of batches."""

from dataclasses import replace

import numpy as np

from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import refuse
from hvd_rl.console import Console, bytes_text
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.fitting import is_log_propensity
from hvd_rl.errors import InputError
from hvd_rl.learner.learner import Learner
from hvd_rl.learner.strategy import Strategy
from hvd_rl.networks.network import Network
from hvd_rl.ope.recognition import record_episodes
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.fixed_length import FixedLengthCheck
from hvd_rl.replay.hindsight import as_sampled
from hvd_rl.replay.holdout import hold_out
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.policy_file import PolicyFile
from hvd_rl.runs.seen_episodes import SeenLog
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import Rows
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training import admission
from hvd_rl.training.acting_ranks.learner_side import ActingRanks
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs
from hvd_rl.training.online_buffer import online_buffer
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.self_play import SnapshotPool
from hvd_rl.training.task_setup import settle_task
from hvd_rl.training.units import Units
from hvd_rl.training.validation import Validation
from hvd_rl.training.warm_start import (
    read_starting_policy,
    require_same_outputs,
    warm_start_warnings,
    weights_for_task,
    with_named_weights,
)


class TrainerState:
    """All ranks build theirs together. It is as a new run has it, until a checkpoint is loaded into its parts."""

    def __init__(
        self,
        config: Config,
        envs: Envs | ActingRanks,
        plan: DevicePlan,
        strategy: Strategy,
        coordinator: Coordinator,
        console: Console,
        resumed: Manifest | None,
    ) -> None:
        """`resumed` is the newest checkpoint of the run that goes on, whose task this job keeps."""
        self._config = config
        self._coordinator = coordinator
        self._console = console
        self._agent = make_agent(config.agent)
        self.env_ids = envs.ids  # whose rows this rank holds
        ranks = coordinator.ranks
        schedule = Schedule(config)
        coordinator.run_here(lambda: plan.require_wanted_devices(config, acts=isinstance(envs, Envs)))
        coordinator.run_here(lambda: admission.require_data_and_batch(config, ranks.size))
        if not resumed:
            coordinator.run_here(lambda: refuse(config, self._agent.open_questions(config)))
            coordinator.run_here(lambda: require_same_outputs(config))

        # A resumed run has all that came from its starting policy, whose folder may be gone.
        self._starting_policy = (
            None if resumed else coordinator.run_here(lambda: read_starting_policy(config))
        )
        self.initial_weights_sha256 = resumed.initial_weights_sha256 if resumed else None
        if self._starting_policy:
            self.initial_weights_sha256 = self._starting_policy.digest
            for warning in warm_start_warnings(config, self._starting_policy):
                console.warn(warning)

        self.task, self.frame_stack, data = self._settle_task(envs, resumed)
        plan.fit_threads(config, self.task, self.frame_stack)
        envs.prepare(self.frame_stack, self._agent.state_size)

        self.learner = coordinator.run_here(lambda: self._make_learner(strategy, schedule.total_updates))
        for warning in self.learner.review_user_code(ranks if strategy.splits_batches else None):
            console.warn(warning)

        self.snapshot_pool = SnapshotPool(config, self.learner.policy_network(online=config.online))

        self.capacities = self._capacities()
        self.validation: Validation | None = None
        self.seen_log: SeenLog | None = None  # the episodes that this job trains on or picks by
        self.units = Units(config, self.learner, ranks)
        buffer, self.contents = self._make_buffer(envs.ids, data)
        if self.validation and not resumed:
            if not self.validation.has_rewards:
                coordinator.run_here(lambda: admission.require_imitation(config, self._agent))
            if problem := admission.constant_reward_problem(config, self._agent, buffer, ranks):
                coordinator.fail(InputError(problem))
        self._fixed_length_check = None
        if config.online and not resumed and admission.may_need_reward_constant(config, self._agent):
            self._fixed_length_check = FixedLengthCheck(config.actors.envs, ranks)
        # Without its parts, which may hold a whole table.
        self.dataset = replace(data.dataset, parts=(), table=None) if data else None
        self.loading_seconds = data.loading_seconds if data else 0

        period = strategy.chunk_period(schedule.round_updates)
        self.pipeline = coordinator.run_here(lambda: plan.pipeline(config, buffer, self.task, period, ranks))
        if self.pipeline.device_cache:
            self.contents += ", mirrored on the GPU"
        self.sampler = self._agent.make_sampler(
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
    def dataset_fingerprint(self) -> str | None:
        return self.dataset.fingerprint if self.dataset else None

    @property
    def log_columns(self) -> dict[str, list[str]]:
        """A table's names for its action and its propensity, under which `predict` writes the next log."""
        if self.dataset is None or self.dataset.format != "table":
            return {}
        columns = self.dataset.schemas[0].columns
        roles = (Role.ACTION, Role.PROPENSITY)
        names = {role.value: [column.name for column in columns if column.role is role] for role in roles}
        if isinstance(
            self._config.dataset.columns.action, list
        ):  # whose order is that of the action's elements
            names["action"] = self._config.dataset.columns.action
        return names | {"propensity": [name for name in names["propensity"] if not is_log_propensity(name)]}

    def observe(self, env_ids: np.ndarray, rows: Rows, updates_done: int) -> None:
        """Takes in a round's new rows, and refuses rewards that the agent could not learn from."""
        if self._config.replay.hindsight_goals:
            rows = as_sampled(rows)
        self.units.observe(env_ids, rows, updates_done)
        if self._fixed_length_check and self.units.rewards:
            rewards = self.units.rewards.unshifted.of_all_steps
            if problem := self._fixed_length_check.problem_after(env_ids, rows, rewards):
                self._coordinator.fail(InputError(problem))

    def _capacities(self) -> list[int]:
        """Returns the rows in the ring of each of the job's envs."""
        config = self._config
        if not config.online:
            return []
        capacities = self._agent.sampler.capacities(config, self.frame_stack)
        if (
            self.task.seats and self._agent.sampler.on_policy
        ):  # Any step may be led by a whole stack of frames.
            further_rows = (self.frame_stack - 1) * config.train.round_env_steps // config.actors.envs
            return [capacity + further_rows for capacity in capacities]
        return capacities

    def _settle_task(
        self, envs: Envs | ActingRanks, resumed: Manifest | None
    ) -> tuple[TaskSpec, int, OfflineData | None]:
        """Returns the job's task, its frame stack and this rank's data. Refuses actions that the agent lacks."""
        config = self._config
        coordinator = self._coordinator
        env = envs.describe(coordinator)
        envs.pass_on_warnings(coordinator, self._console)
        if env:
            env_task, _ = env
            env_key = "env.factory" if config.env.factory else "env.id"
            coordinator.run_here(lambda: admission.require_actions(config, self._agent, env_task, env_key))

        resumed_task = TaskSpec.from_json(resumed.task) if resumed else None
        policy = self._starting_policy
        if resumed and resumed_task and config.agent.initial_weights:
            policy = PolicyFile(resumed_task, resumed.frame_stack, {}, 0)
        resumed_stack = resumed.frame_stack if resumed else None
        task, frame_stack, data = settle_task(
            config, env, coordinator, self._console, policy, resumed_task, resumed_stack
        )

        coordinator.run_here(lambda: admission.require_actions(config, self._agent, task, "dataset.path"))
        if not env and (warning := admission.quantities_warning(config, self._agent, task)):
            self._console.warn(warning)
        if warning := admission.single_step_warning(config, self._agent, task):
            self._console.warn(warning)
        return task, frame_stack, data

    def _make_learner(self, strategy: Strategy, total_updates: int) -> Learner:
        config = self._config
        if self._starting_policy:
            self._starting_policy = with_named_weights(self._starting_policy, config)

        def make_network() -> Network:
            network = self._agent.network(self.task, self.frame_stack, int(seeds(config.seed, "weights")[0]))
            self._warm_start(network)
            return network

        return strategy.learner(make_network, config.optimizer, total_updates, config.seed)

    def _warm_start(self, network: Network) -> None:
        if self._starting_policy:
            place = f"agent.initial_weights: {self._config.agent.initial_weights}"
            network.agent.warm_start(network, weights_for_task(self._starting_policy, network), place)

    def _make_buffer(self, env_ids: range, data: OfflineData | None) -> tuple[ReplayBuffer, str]:
        """Returns this rank's buffer, and a description of what it holds."""
        config = self._config
        coordinator = self._coordinator
        if config.online:
            capacities = self.capacities[env_ids.start : env_ids.stop]
            buffer, contents = online_buffer(
                config, self._agent, self.task, self.frame_stack, capacities, data, coordinator
            )
            buffer.reward_constant = config.agent.reward_constant or 0
            if data:
                self.units.fit_to_log(buffer)
                self.seen_log = record_episodes(data, True, coordinator.ranks)
            return buffer, contents

        assert data is not None
        shares = config.dataset
        if config.agent.recurrent or self.task.action.counts:  # No log can judge such a policy.
            shares = shares.model_copy(update={"verdict_fraction": 0})
        holdout = hold_out(data, shares, coordinator.ranks)
        buffer = data.buffer(self.frame_stack, holdout.training)
        held_out = None
        if holdout.validation_start < holdout.verdict_start:
            held_out = data.buffer(self.frame_stack, holdout.validation)
            held_out.arrays["place"] = holdout.places  # orders the episodes at any rank count
        self.seen_log = record_episodes(data, holdout.seen(config.train.pick_policy), coordinator.ranks)
        if data.dataset.table and data.dataset.table.why_undated:
            self._console.warn(f"{data.dataset.table.why_undated} So the log counts as one without dates.")
        for part in (buffer, held_out):
            if part is not None:
                part.reward_constant = config.agent.reward_constant or 0
        self.validation = Validation(config, self.learner.network, buffer, held_out, coordinator)
        networks = [self.learner.network, self.learner.target]
        self.units.fit_to_log(buffer)
        self.learner.network.agent.fit_to_data(networks, buffer, coordinator.ranks)
        for network in networks:  # so that the data sets only what the starting policy lacks
            self._warm_start(network)
        if self._starting_policy:
            self.units.fit_to_log(buffer)
        size = bytes_text(sum(array.nbytes for array in data.shard.arrays.values()))
        where = "memory-mapped" if data.shard.on_disk else "in memory"
        kept_back = np.count_nonzero(data.shard.arrays["kind"][holdout.places >= holdout.verdict_start])
        parts = [f"{len(buffer):,} transitions and {len(held_out or ()):,} held out"]
        if kept_back:
            parts.append(f"{kept_back:,} kept back for a verdict")
        contents = ", ".join([*parts, f"{size} {where}"])
        return buffer, f"{contents}; {holdout.remark}" if holdout.remark else contents
