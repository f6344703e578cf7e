"""The frozen copy of the network that actors and evaluations use while the learner moves on."""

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
    def __init__(
        self, config: Config, network: Network, envs: Envs, plan: DevicePlan, coordinator: Coordinator
    ) -> None:
        self._config, self.envs, self._coordinator = config, envs, coordinator
        self._agent, self.failed = network.agent, False
        for pool in filter(None, (envs.training, envs.evaluation)) if network.recurrent else ():
            pool.policy_inputs.use_recurrent_state(network.state_size)
        self.takes_turns = takes_turns(config, coordinator.ranks.local_size) and not plan.placement.on_gpu
        device = acting_device(config, plan.placement, network.name)
        with tf.device(device):
            copy = network.twin()
        self.refresh: Callable[[], None] = tf.function(
            lambda: copy.copy_from(network), autograph=False
        ).get_concrete_function()
        behaviour = functools.partial(
            ActingPolicy, copy, seed=config.seed, device=device, eager=config.train.eager
        )
        self._explorer = behaviour(explore=True, stores=True)
        self._evaluated = behaviour(explore=samples_in_evaluation(config, network), like=self._explorer)

    def collect(self, steps: range) -> Collector:
        config, pool = self._config, self.envs.training
        assert pool is not None
        epsilon = functools.partial(self._agent.epsilon, config)
        envs, least = config.actors.envs, 1 if self._agent.sampler.on_policy else MAX_STEPS_AHEAD
        ahead = max(config.train.round_env_steps // envs, least)
        collection = Collector(pool, self._explorer, steps, envs, epsilon, config.seed, ahead)
        self._run(pool, collection)
        return collection

    def play(self) -> list[PlayedEpisode]:
        """The job's evaluation episodes, which the ranks share. Every evaluation of a run plays the same seeds."""
        settings, pool, coordinator = self._config.evaluation, self.envs.evaluation, self._coordinator

        def play() -> list[PlayedEpisode]:
            if pool is None:
                return []
            limits = settings.epsilon, settings.max_episode_steps, self._config.seed
            self._run(pool, trial := EvaluationDriver(pool, self._evaluated, self.envs.episodes, *limits))
            return trial.episodes

        self.refresh()
        played = coordinator.ranks.gather(coordinator.run_in_background(play, supervised=False))
        return sorted(PlayedEpisode(*fields) for own in played for fields in own)

    def _run(self, pool: ActorPool, driver: Driver) -> None:
        try:
            pool.run(driver, self._coordinator.cancel, self._coordinator.heartbeat)
        except ReportedError:
            self.failed = True
            raise
