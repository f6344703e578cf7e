"""Acts in a rank's PettingZoo envs: for every seat with the one policy, or in self-play also with its snapshots."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from hvd_rl.actors.collector import MAX_STEPS_AHEAD, Collected
from hvd_rl.actors.evaluation import PlayedEpisode
from hvd_rl.actors.games.collector import GameCollector, Sparring
from hvd_rl.actors.games.evaluation import SNAPSHOTS, GameEvaluation, Opponent, self_play_evaluations
from hvd_rl.actors.games.queues import Pieces
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.networks.acting.policy import samples_in_evaluation
from hvd_rl.networks.network import Network
from hvd_rl.training.acting import Acting
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs

_FEWEST_STEPS_OF_A_PIECE = 8


def make_acting(
    config: Config, network: Network, envs: Envs, plan: DevicePlan, coordinator: Coordinator
) -> Acting:
    has_games = any(pool.task.seats for pool in envs.pools)
    return (GameActing if has_games else Acting)(config, network, envs, plan, coordinator)


class GameActing(Acting):
    def __init__(
        self, config: Config, network: Network, envs: Envs, plan: DevicePlan, coordinator: Coordinator
    ) -> None:
        super().__init__(config, network, envs, plan, coordinator)
        if pool := envs.training:
            epsilon = functools.partial(self._agent.epsilon, config)
            pieces = self._pieces(len(pool.task.seats))
            self._collector = GameCollector(
                pool, self._behaviour_policy, config.actors.envs, epsilon, config.seed, pieces
            )
        if config.self_play.snapshots:
            with tf.device(self._device):
                self._snapshot_network = network.twin()
            self._loaded_step: int | None = None
            make_policy = functools.partial(self._make_policy, self._snapshot_network)
            self._sparring_policy = make_policy(explore=True)
            self._opposing_policy = make_policy(explore=samples_in_evaluation(config, network))

    def _pieces(self, seat_count: int) -> Pieces:
        config = self._config
        if not self._agent.sampler.on_policy:  # Long pieces keep n-step returns and sequences whole.
            return Pieces(max(MAX_STEPS_AHEAD // seat_count, _FEWEST_STEPS_OF_A_PIECE), at_episode_end=True)
        if config.agent.recurrent:  # A sequence has one stored state, so it has to be one seat's.
            return Pieces(self._agent.sampler.sample_steps(config))
        return Pieces(config.train.round_env_steps, at_round_end=True)

    def _load_snapshot(self, step: int) -> None:
        if step != self._loaded_step:
            self._snapshot_network.load_state_dict(self.snapshots[step], f"The snapshot of step {step:,}")
            self._loaded_step = step

    def collect(self, steps: range) -> Collected:
        assert self.envs.training is not None
        sparring = None
        for step in self.snapshots:
            self._load_snapshot(step)
            sparring = Sparring(self._sparring_policy, self._config.self_play.snapshot_share)
        self._run(self.envs.training, self._collector.begin_round(steps, sparring))
        return Collected(*self._collector.rows(), self._collector.episodes)

    def play_share(self) -> list[PlayedEpisode]:
        pool = self.envs.evaluation
        if pool is None:
            return []
        config = self._config
        settings = config.evaluation
        evaluation = functools.partial(
            GameEvaluation,
            pool,
            self._evaluation_policy,
            epsilon=settings.epsilon,
            max_steps=settings.max_episode_steps,
            seed=config.seed,
        )

        def snapshot(step: int) -> Opponent:
            self._load_snapshot(step)
            return Opponent(SNAPSHOTS, self._opposing_policy, settings.epsilon)

        drivers: Iterable[GameEvaluation] = [evaluation(numbers=self.envs.episodes)]
        if config.self_play.snapshots:
            snapshots = [functools.partial(snapshot, step) for step in self.snapshots]
            drivers = self_play_evaluations(
                evaluation, self.envs.episodes, self._evaluation_policy, snapshots
            )
        episodes = []
        for driver in drivers:
            self._run(pool, driver)
            episodes += driver.episodes
        return episodes
