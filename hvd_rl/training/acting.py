"""The frozen copy of the network that actors and evaluations use while the learner moves on."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvd_rl.actors.collection import Collection
from hvd_rl.agents.behaviour import Behaviour
from hvd_rl.agents.exploration import epsilon_at
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.networks.network import Network
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs


class Acting:
    def __init__(
        self, config: Config, network: Network, envs: Envs, plan: DevicePlan, coordinator: Coordinator
    ) -> None:
        self._config, self._envs, self._coordinator = config, envs, coordinator
        device = plan.acting_device(config, network.name)
        with tf.device(device):
            copy = network.twin()
        self.refresh: Callable[[], None] = tf.function(
            lambda: copy.copy_from(network), autograph=False
        ).get_concrete_function()
        behaviour = functools.partial(
            Behaviour, copy, seed=config.seed, device=device, eager=config.train.eager
        )
        self._explorer, self.greedy = behaviour(explore=True), behaviour(explore=False)

    def collect(self, steps: range) -> Collection:
        config, pool = self._config, self._envs.training
        assert pool is not None
        epsilon = functools.partial(epsilon_at, config)
        collection = Collection(pool, self._explorer, steps, config.actors.envs, epsilon, config.seed)
        pool.run(collection, self._coordinator.cancel)
        return collection
