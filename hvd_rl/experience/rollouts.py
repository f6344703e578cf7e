"""Serves the latest round to a replay-free agent: its targets once, then minibatches for each epoch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.agents import returns
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.experience.moments import Moments
from hvd_rl.experience.store import Store, Transitions
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.masking import legal_only
from hvd_rl.networks.network import Network
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import Rows


def rollout_capacity(config: Config, frame_stack: int) -> int:
    """Rows that one env needs: at worst every step ends an episode, and every restart adds a reset."""
    steps = config.train.round_env_steps // config.actors.envs
    return 2 * steps + frame_stack + 2 + 64


class Rollouts:
    priorities = None

    def __init__(
        self,
        store: Store,
        config: Config,
        envs: range,
        network: Network,
        ranks: Ranks,
        frames_at: Callable[[np.ndarray], Any],
    ) -> None:
        """`network` is the one that targets are bootstrapped from."""
        self.store, self._config, self._envs, self._ranks = store, config, envs, ranks
        self._steps = config.train.round_env_steps // config.actors.envs
        self._minibatches = config.train.round_env_steps // config.train.batch_size
        sizes = [-(-count * self._steps // self._minibatches) for count in ranks.gather(len(envs))]
        self.batch_size = sum(sizes)
        self.samples = range(sum(sizes[: ranks.rank]), sum(sizes[: ranks.rank + 1]))
        self._frames_at = frames_at

        def judge(observation: tf.Tensor, mask: tf.Tensor, action: tf.Tensor) -> dict[str, tf.Tensor]:
            values = network(observation)
            if network.has_q_values:
                return {"value": tf.reduce_max(legal_only(values.q, mask), axis=-1)}
            policy = distribution(values.policy, mask, network.task.action)
            return {"value": values.state_value, "log_prob": policy.log_prob(action)}

        self._judge = BatchedInference(network, judge, eager=config.train.eager)

    def add(self, streams: np.ndarray, rows: Rows) -> None:
        self.store.append(streams, rows)

    def learned(self, errors: np.ndarray) -> None:
        """Replay-free agents keep no priorities."""

    def draw(self, updates: range) -> Transitions | None:
        """Like Replay.draw; None if a resume lost part of the round."""
        positions = self._latest_positions()
        if not all(self._ranks.gather(positions is not None)) or positions is None:
            return None
        columns, slots = self._prepare(positions)
        # A stop may have come in the middle of the round, whose updates always end together.
        per_round = self._config.train.epochs * self._minibatches
        order, real = (part[-len(updates) :] for part in self._minibatch_order(updates.stop - per_round))
        columns = {name: column.reshape(-1, *column.shape[2:])[order] for name, column in columns.items()}
        columns["weight"] = (real / self._config.train.batch_size).astype(np.float32)
        return Transitions(columns, {"observation": slots.reshape(-1, slots.shape[-1])[order]})

    def _latest_positions(self) -> np.ndarray | None:
        """[env, step]: the rows that complete each env's steps of the round."""
        store = self.store
        streams = np.arange(len(self._envs))[:, None]
        positions = store.heads[:, None] - np.arange(store.capacities[0], 0, -1)
        usable = (positions >= store.tails[:, None]) & store.usable(streams, positions)
        wanted = usable & (usable[:, ::-1].cumsum(1)[:, ::-1] <= self._steps)
        if wanted.sum() < len(streams) * self._steps:
            return None
        return positions[wanted].reshape(len(streams), self._steps)

    def _prepare(self, positions: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        store, agent = self.store, self._config.agent
        streams = np.broadcast_to(np.arange(len(positions))[:, None], positions.shape)
        step, frames = store.transitions(streams, positions, agent.gamma, 1, agent.reward_clip)
        continues = np.pad(np.diff(positions) == 1, [(0, 0), (0, 1)])
        # Most successors are the next step's observation, so only the others are looked at separately.
        count, ends = positions.size, ~continues
        actions = step["action"].reshape(count, *step["action"].shape[2:])
        judged = self._judge(
            self._frames_at,
            np.concatenate([frames["observation"].reshape(count, -1), frames["next_observation"][ends]]),
            np.concatenate([step["mask"].reshape(count, -1), step["next_mask"][ends]]),
            np.concatenate([actions, step["action"][ends]]),
        )
        value = judged["value"][:count].reshape(positions.shape)
        next_value = np.roll(value, -1, axis=1)
        next_value[ends] = judged["value"][count:]
        sequences = returns.Sequences(step["reward"], step["discount"], continues, value, next_value)
        acted = store.arrays["log_prob"][store.slots(streams, positions)]
        if agent.name == "pqn":
            target, advantage = returns.q_lambda(sequences, agent.trace_lambda), np.zeros(value.shape)
        elif agent.name == "impala":
            ratio = np.exp(np.minimum(judged["log_prob"][:count].reshape(value.shape) - acted, 0))
            target, advantage = returns.v_trace(sequences, ratio, agent.trace_lambda)
        else:
            advantage = returns.gae(sequences, agent.trace_lambda)
            target, whole = value + advantage, Moments.of(advantage.ravel()).over_ranks(self._ranks)
            advantage = (advantage - whole.mean) / (whole.deviation + 1e-8)
        columns = {"action": step["action"], "mask": step["mask"], "log_prob": acted}
        floats = {"target": target.astype(np.float32), "advantage": advantage.astype(np.float32)}
        return columns | floats, frames["observation"]

    def _minibatch_order(self, round_key: int) -> tuple[np.ndarray, np.ndarray]:
        """[update, sample]: indices of this rank's steps, and which of them are not padding.

        Each env's steps are shuffled and dealt out to the minibatches in turn. So minibatches are equal in
        size, and hold the same steps at any number of ranks.
        """
        steps, minibatches, epochs = self._steps, self._minibatches, self._config.train.epochs
        envs, count = np.array(self._envs)[:, None], len(self._envs) * steps
        keys = uniform(
            self._config.seed, "minibatch", round_key, np.arange(epochs)[:, None, None], envs, range(steps)
        )
        shuffled = (keys.argsort(-1) + (envs - envs[0]) * steps).reshape(epochs, count)
        first = (np.arange(minibatches) - self._envs.start * steps) % minibatches
        dealt = first[:, None] + minibatches * np.arange(len(self.samples))
        order = shuffled[:, np.minimum(dealt, count - 1)].reshape(epochs * minibatches, -1)
        return order, np.tile(dealt < count, (epochs, 1))
