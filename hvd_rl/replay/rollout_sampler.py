"""Serves the latest round to an agent: its targets once, then minibatches for each epoch."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.returns import Sequences
from hvd_rl.replay.sampler import Cadence, Sampler, Setback
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import RolloutBatch, Rows


class RolloutSampler(Sampler):
    batch, name, size_key, rescales_inputs = RolloutBatch, "rollout buffer", "train.round_env_steps", True
    on_policy = True

    def __init__(
        self,
        buffer: ReplayBuffer,
        config: Config,
        envs: range,
        ranks: Ranks,
        estimate: Callable[..., Any],
        targets: Callable[[Sequences, Rows, Ranks], Rows],
    ) -> None:
        """`estimate` maps frame slots, masks and actions to a `value` and more. `targets` gets all of it."""
        self._estimate, self._targets = estimate, targets
        self.buffer, self._config, self._envs, self._ranks = buffer, config, envs, ranks
        self._steps = config.train.round_env_steps // config.actors.envs
        self._length = self.sample_steps(config)
        self._each = self._steps // self._length  # samples of an env in a round
        self._minibatches = config.train.round_env_steps // config.train.batch_size
        sizes = [-(-count * self._each // self._minibatches) for count in ranks.gather(len(envs))]
        self.batch_size = sum(sizes)
        self.samples = range(sum(sizes[: ranks.rank]), sum(sizes[: ranks.rank + 1]))

    @staticmethod
    def cadence(config: Config) -> Cadence:
        train = config.train
        return Cadence(Fraction(train.epochs, train.batch_size), 0, train.round_env_steps, train.batch_size)

    @staticmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        """At worst every step ends an episode, and every restart adds a reset."""
        steps = config.train.round_env_steps // config.actors.envs
        return [2 * steps + frame_stack + 2 + 64] * config.actors.envs

    def setback(self, saved: int, held: int, complete: bool) -> Setback | None:
        missing = Setback("The last round's steps are missing, so its updates are skipped.", skips_round=True)
        return missing if held < saved or not complete else None

    def draw(self, updates: range) -> Transitions | None:
        positions = self._latest_positions()
        if not all(self._ranks.gather(positions is not None)) or positions is None:
            return None
        samples = self._as_samples(*self._prepare(positions))
        # A stop may have come in the middle of the round, whose updates always end together.
        per_round = self._config.train.epochs * self._minibatches
        order, real = (part[-len(updates) :] for part in self._minibatch_order(updates.stop - per_round))
        columns, frames = ({name: column[order] for name, column in part.items()} for part in samples)
        columns["weight"] = (real / (self._config.train.batch_size // self._length)).astype(np.float32)
        return Transitions(columns, frames)

    def _as_samples(self, columns: Rows, slots: np.ndarray) -> Transitions:
        """From [env, step, ...] to [sample, ...]."""
        columns = {name: column.reshape(-1, *column.shape[2:]) for name, column in columns.items()}
        return Transitions(columns, {"observation": slots.reshape(-1, slots.shape[-1])})

    def _latest_positions(self) -> np.ndarray | None:
        """[env, step]: the rows that complete each env's steps of the round."""
        buffer = self.buffer
        streams = np.arange(len(self._envs))[:, None]
        positions = buffer.heads[:, None] - np.arange(buffer.capacities[0], 0, -1)
        usable = (positions >= buffer.tails[:, None]) & buffer.usable(streams, positions)
        wanted = usable & (usable[:, ::-1].cumsum(1)[:, ::-1] <= self._steps)
        if wanted.sum() < len(streams) * self._steps:
            return None
        return positions[wanted].reshape(len(streams), self._steps)

    def _prepare(self, positions: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        buffer, agent = self.buffer, self._config.agent
        streams = np.broadcast_to(np.arange(len(positions))[:, None], positions.shape)
        step, frames = buffer.transitions(streams, positions, agent.gamma, 1, agent.reward_clip)
        continues = np.pad(np.diff(positions) == 1, [(0, 0), (0, 1)])
        # Most successors are the next step's observation, so only the others are looked at separately.
        count, ends = positions.size, ~continues
        estimates = self._estimates(step, frames, ends)
        now = {name: column[:count].reshape(positions.shape) for name, column in estimates.items()}
        next_value = np.roll(now["value"], -1, axis=1)
        next_value[ends] = estimates["value"][count:]
        sequences = Sequences(step.pop("reward"), step.pop("discount"), continues, now["value"], next_value)
        del step["next_mask"]
        targets = self._targets(sequences, step | now, self._ranks)
        return step | {name: column.astype(np.float32) for name, column in targets.items()}, frames[
            "observation"
        ]

    def _estimates(self, step: Rows, frames: Rows, ends: np.ndarray) -> Rows:
        """Of all steps' observations, followed by those of the successors of the `ends`."""
        actions = step["action"].reshape(ends.size, *step["action"].shape[2:])
        return self._estimate(
            np.concatenate([frames["observation"].reshape(ends.size, -1), frames["next_observation"][ends]]),
            np.concatenate([step["mask"].reshape(ends.size, -1), step["next_mask"][ends]]),
            np.concatenate([actions, step["action"][ends]]),
        )

    def _minibatch_order(self, round_key: int) -> tuple[np.ndarray, np.ndarray]:
        """[update, sample]: indices of this rank's samples, and which of them are not padding.

        Each env's samples are shuffled and dealt out to the minibatches in turn. So minibatches are equal in
        size, and hold the same steps at any number of ranks.
        """
        steps, minibatches, epochs = self._each, self._minibatches, self._config.train.epochs
        envs, count = np.array(self._envs)[:, None], len(self._envs) * steps
        keys = uniform(
            self._config.seed, "minibatch", round_key, np.arange(epochs)[:, None, None], envs, range(steps)
        )
        shuffled = (keys.argsort(-1) + (envs - envs[0]) * steps).reshape(epochs, count)
        first = (np.arange(minibatches) - self._envs.start * steps) % minibatches
        dealt = first[:, None] + minibatches * np.arange(len(self.samples))
        order = shuffled[:, np.minimum(dealt, count - 1)].reshape(epochs * minibatches, -1)
        return order, np.tile(dealt < count, (epochs, 1))
