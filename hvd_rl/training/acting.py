"""Acts in a rank's envs, for training and for evaluation, with a frozen copy of the network."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

import tensorflow as tf

from hvd_rl.actors.collector import MAX_STEPS_AHEAD, Collected, Collector
from hvd_rl.actors.evaluation import EvaluationDriver, PlayedEpisode
from hvd_rl.actors.pool import ActorPool, Driver
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.errors import ReportedError
from hvd_rl.networks.acting.policy import ActingPolicy, acting_device, samples_in_evaluation
from hvd_rl.networks.network import Network
from hvd_rl.runs.snapshot_arrays import Snapshots
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs
from hvd_rl.training.reporting import Reporter


class Acting:
    """Collects steps and plays evaluation episodes.

    Both use a copy of the network, which changes only when `refresh` copies the learner's weights into it. So
    the learner can move on meanwhile, and no action depends on how far it has come.
    """

    def __init__(
        self, config: Config, network: Network, envs: Envs, plan: DevicePlan, coordinator: Coordinator
    ) -> None:
        self._config = config
        self._coordinator = coordinator
        self._agent = network.agent
        self.envs = envs
        self.failed = False  # an env or an actor has failed
        self.snapshots: Snapshots = {}  # in self-play, the opponents in the next round or evaluation
        if network.recurrent:
            for pool in envs.pools:
                pool.policy_inputs.use_recurrent_state(network.state_size)

        self._device = device = acting_device(config, plan.placement, network.name)
        with tf.device(device):
            frozen_network = network.twin()
        self._standardizers = frozen_network.standardizers
        copy_weights = tf.function(lambda: frozen_network.copy_from(network), autograph=False)
        self._copy_weights: Callable[[], None] = copy_weights.get_concrete_function()

        self._make_policy = functools.partial(
            ActingPolicy,
            seed=config.seed,
            device=device,
            eager=config.train.eager,
            marks_greedy=config.online and self._agent.cuts_returns,
        )
        make_policy = functools.partial(self._make_policy, frozen_network)
        self._behaviour_policy = make_policy(explore=True, stores_steps=True)
        self._evaluation_policy = make_policy(
            explore=samples_in_evaluation(config, network), share_program_with=self._behaviour_policy
        )

    def refresh(self, *, ignores_observations: bool = False) -> None:
        """Copies the weights. A policy that `ignores_observations` takes every number in one for its mean."""
        self._copy_weights()
        if ignores_observations:
            for layer in self._standardizers:
                layer.scale.assign(tf.zeros_like(layer.scale))

    def collect(self, steps: range) -> Collected:
        """Takes this rank's share of the job's env steps `steps`."""
        config = self._config
        pool = self.envs.training
        assert pool is not None
        # How many steps an env may run ahead of the slowest: a round's worth, and off-policy no fewer than usual.
        steps_per_env = config.train.round_env_steps // config.actors.envs
        fewest_steps_ahead = 1 if self._agent.sampler.on_policy else MAX_STEPS_AHEAD
        collector = Collector(
            pool,
            self._behaviour_policy,
            steps,
            config.actors.envs,
            functools.partial(self._agent.epsilon, config),
            config.seed,
            max(steps_per_env, fewest_steps_ahead),
        )
        self._run(pool, collector)
        return Collected(*collector.rows(), collector.episodes)

    def play_share(self) -> list[PlayedEpisode]:
        """Plays this rank's share of the job's evaluation episodes. Every evaluation of a run plays the same seeds."""
        pool = self.envs.evaluation
        if pool is None:
            return []
        settings = self._config.evaluation
        driver = EvaluationDriver(
            pool,
            self._evaluation_policy,
            self.envs.episodes,
            settings.epsilon,
            settings.max_episode_steps,
            self._config.seed,
        )
        self._run(pool, driver)
        return driver.episodes

    def _run(self, pool: ActorPool, driver: Driver) -> None:
        try:
            pool.run(driver, self._coordinator.cancel, self._coordinator.heartbeat)
        except ReportedError:
            self.failed = True
            raise


class ActingBesideLearning:
    """Fits `Acting` into the rounds of a rank that also learns. All ranks make every call together."""

    def __init__(
        self, acting: Acting, reporter: Reporter, coordinator: Coordinator, *, takes_turns: bool
    ) -> None:
        """A rank that `takes_turns` collects after its updates, and not during them."""
        self._acting = acting
        self._reporter = reporter
        self._coordinator = coordinator
        self._takes_turns = takes_turns
        self._steps = range(0)
        self._collecting: Future[Collected | None] | None = None

    @property
    def failed(self) -> bool:
        return self._acting.failed

    def start_round(self, steps: range, opponent: Snapshots, *, ignores_observations: bool) -> None:
        """Has the actors take these steps, with the weights as they are now."""
        self._steps = steps
        self._acting.snapshots = opponent
        if steps:
            self._acting.refresh(ignores_observations=ignores_observations)
        self._collecting = None if self._takes_turns else self._coordinator.start(self._collect)

    def finish_round(self) -> Collected | None:
        """Waits for all ranks' steps, and returns this rank's."""
        collecting = self._collecting or self._coordinator.start(self._collect)
        with self._reporter.timing("waiting"):
            return self._coordinator.wait(collecting, supervised=False)

    def _collect(self) -> Collected | None:
        with self._reporter.timing("acting"):
            return self._acting.collect(self._steps) if self._steps else None

    def play(self, snapshots: Snapshots) -> list[PlayedEpisode]:
        """Plays the job's evaluation episodes with the learner's present weights, and returns them in order."""
        self._acting.refresh()
        self._acting.snapshots = snapshots
        local_episodes = self._coordinator.run_in_background(self._acting.play_share, supervised=False)
        by_rank = self._coordinator.ranks.gather(local_episodes)
        return sorted(PlayedEpisode(*fields) for episodes in by_rank for fields in episodes)
