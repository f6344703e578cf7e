"""Acts in a rank's envs, for training and for evaluation, with a frozen copy of the network."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvd_rl.actors.collector import MAX_STEPS_AHEAD, Collector
from hvd_rl.actors.evaluation import EvaluationDriver, PlayedEpisode
from hvd_rl.actors.pool import ActorPool, Driver
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.errors import ReportedError
from hvd_rl.networks.acting.policy import ActingPolicy, acting_device, samples_in_evaluation
from hvd_rl.networks.network import Network
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs, takes_turns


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
        self.takes_turns = takes_turns(config, coordinator.ranks.local_size) and not plan.placement.on_gpu
        if network.recurrent:
            for pool in envs.pools:
                pool.policy_inputs.use_recurrent_state(network.state_size)

        device = acting_device(config, plan.placement, network.name)
        with tf.device(device):
            frozen_network = network.twin()
        self._standardizers = frozen_network.standardizers
        copy_weights = tf.function(lambda: frozen_network.copy_from(network), autograph=False)
        self.refresh: Callable[[], None] = copy_weights.get_concrete_function()

        make_policy = functools.partial(
            ActingPolicy,
            frozen_network,
            seed=config.seed,
            device=device,
            eager=config.train.eager,
            marks_greedy=config.online and self._agent.cuts_returns,
        )
        self._behaviour_policy = make_policy(explore=True, stores_steps=True)
        self._evaluation_policy = make_policy(
            explore=samples_in_evaluation(config, network), share_program_with=self._behaviour_policy
        )

    def ignore_observations(self) -> None:
        """Until the next `refresh`, the policy takes every number in an observation for its mean."""
        for layer in self._standardizers:
            layer.scale.assign(tf.zeros_like(layer.scale))

    def collect(self, steps: range) -> Collector:
        """Takes this rank's share of the job's env steps `steps`, and returns the collector that holds them."""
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
        return collector

    def play(self) -> list[PlayedEpisode]:
        """Plays the job's evaluation episodes with the learner's present weights, and returns them in order.

        All ranks call this together, and each plays a share. Every evaluation of a run plays the same seeds.
        """
        self.refresh()
        local_episodes = self._coordinator.run_in_background(self._play_local_share, supervised=False)
        by_rank = self._coordinator.ranks.gather(local_episodes)
        return sorted(PlayedEpisode(*fields) for episodes in by_rank for fields in episodes)

    def _play_local_share(self) -> list[PlayedEpisode]:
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
