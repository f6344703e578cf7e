"""Serves the latest round to an on-policy agent: computes its targets once, then deals minibatches for each epoch."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.returns import Sequences
from hvd_rl.replay.sampler import Cadence, LostStepsPlan, Sampler
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import RolloutBatch, Rows

_SPARE_ROWS = 66  # in the ring of each env, since every restart of an actor adds the row of a reset


class RolloutSampler(Sampler):
    """Samples the single steps of the latest round, each once in every epoch."""

    batch: ClassVar[Any] = RolloutBatch
    name = "rollout buffer"
    size_key = "train.round_env_steps"
    rescales_inputs = True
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
        """`envs` are this rank's, as the job numbers them.

        `estimate` maps frame slots, masks and actions to columns, one of which is `value`. `targets` gets the
        round's steps with those columns, and returns the columns that the loss learns from.
        """
        self.buffer = buffer
        self._config = config
        self._envs = envs
        self._ranks = ranks
        self._estimate = estimate
        self._targets = targets

        self._steps_per_env = config.train.round_env_steps // config.actors.envs
        self._steps_per_sample = self.sample_steps(config)
        self._samples_per_env = self._steps_per_env // self._steps_per_sample
        self._minibatches = config.train.round_env_steps // config.train.batch_size  # in an epoch
        # A rank whose samples do not divide evenly pads some of its minibatches.
        sizes_by_rank = [
            math.ceil(env_count * self._samples_per_env / self._minibatches)
            for env_count in ranks.gather(len(envs))
        ]
        self.batch_size = sum(sizes_by_rank)
        first_sample = sum(sizes_by_rank[: ranks.rank])
        self.samples = range(first_sample, first_sample + sizes_by_rank[ranks.rank])

    @staticmethod
    def cadence(config: Config) -> Cadence:
        train = config.train
        return Cadence(
            updates_per_step=Fraction(train.epochs, train.batch_size),
            length_multiple=train.round_env_steps,
            round_multiple=train.batch_size,
        )

    @staticmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        """Returns room for a round in which every step ends an episode, and so takes two rows."""
        steps_per_env = config.train.round_env_steps // config.actors.envs
        return [2 * steps_per_env + frame_stack + _SPARE_ROWS] * config.actors.envs

    def plan_for_lost_steps(self, saved: int, held: int, complete: bool) -> LostStepsPlan | None:
        if complete and held >= saved:
            return None
        return LostStepsPlan(
            "The last round's steps are missing, so its updates are skipped.", skips_round=True
        )

    def draw(self, updates: range) -> Transitions | None:
        positions = self._latest_positions()
        all_ranks_have_steps = all(self._ranks.gather(positions is not None))
        if positions is None or not all_ranks_have_steps:
            return None
        columns, frame_slots = self._steps_with_targets(positions)
        samples = self._as_samples(columns, frame_slots)

        # After a stop in the middle of a round, `updates` are only the last ones of that round.
        updates_per_round = self._config.train.epochs * self._minibatches
        indices, is_real = self._deal_minibatches(first_update=updates.stop - updates_per_round)
        indices = indices[-len(updates) :]
        is_real = is_real[-len(updates) :]

        columns = {name: column[indices] for name, column in samples.columns.items()}
        frames = {name: slots[indices] for name, slots in samples.frames.items()}
        real_samples_per_batch = self._config.train.batch_size // self._steps_per_sample
        columns["weight"] = (is_real / real_samples_per_batch).astype(np.float32)
        return Transitions(columns, frames)

    def _latest_positions(self) -> np.ndarray | None:
        """Returns the positions of the round's steps as [env, step], or None if an env has too few."""
        buffer = self.buffer
        env_count = len(self._envs)
        streams = np.arange(env_count)[:, None]
        # [env, capacity]: each env's whole ring, oldest row first.
        positions = buffer.heads[:, None] - np.arange(buffer.capacities[0], 0, -1)
        usable = (positions >= buffer.tails[:, None]) & buffer.usable(streams, positions)
        steps_from_here_on = usable[:, ::-1].cumsum(axis=1)[:, ::-1]
        in_round = usable & (steps_from_here_on <= self._steps_per_env)
        if in_round.sum() < env_count * self._steps_per_env:
            return None
        return positions[in_round].reshape(env_count, self._steps_per_env)

    def _steps_with_targets(self, positions: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Returns the columns that the loss needs and the observations' frame slots, all as [env, step, ...]."""
        agent = self._config.agent
        streams = np.broadcast_to(np.arange(len(positions))[:, None], positions.shape)
        steps = self.buffer.transitions(
            streams, positions, agent.gamma, n_step=1, reward_clip=agent.reward_clip
        )
        continues = np.pad(np.diff(positions) == 1, [(0, 0), (0, 1)])

        # Most successors are the next step's observation, so only those of the other steps are estimated apart.
        ends = ~continues
        flat_estimates = self._estimates(steps, ends)
        step_count = positions.size
        estimates = {
            name: column[:step_count].reshape(positions.shape) for name, column in flat_estimates.items()
        }
        next_value = np.roll(estimates["value"], -1, axis=1)
        next_value[ends] = flat_estimates["value"][step_count:]

        sequences = Sequences(
            reward=steps.columns["reward"],
            discount=steps.columns["discount"],
            continues=continues,
            value=estimates["value"],
            next_value=next_value,
        )
        columns = {
            name: column
            for name, column in steps.columns.items()
            if name not in ("reward", "discount", "next_mask")
        }
        targets = self._targets(sequences, columns | estimates, self._ranks)
        columns |= {name: column.astype(np.float32) for name, column in targets.items()}
        return columns, steps.frames["observation"]

    def _estimates(self, steps: Transitions, ends: np.ndarray) -> Rows:
        """Returns flat columns: the estimates at every step, followed by those at the successors of the `ends`."""
        columns, frames = steps
        frame_slots = np.concatenate([flatten_steps(frames["observation"]), frames["next_observation"][ends]])
        masks = np.concatenate([flatten_steps(columns["mask"]), columns["next_mask"][ends]])
        # A successor has no action yet. Only its value is used, so the step's own action fills the place.
        actions = np.concatenate([flatten_steps(columns["action"]), columns["action"][ends]])
        return self._estimate(frame_slots, masks, actions)

    def _as_samples(self, columns: Rows, frame_slots: np.ndarray) -> Transitions:
        """Rearranges [env, step, ...] as [sample, ...], with each env's samples side by side."""
        columns = {name: flatten_steps(column) for name, column in columns.items()}
        return Transitions(columns, {"observation": flatten_steps(frame_slots)})

    def _deal_minibatches(self, first_update: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of this rank's samples for a whole round, and which are not padding: [update, sample].

        Each env's samples are shuffled, and the job's envs then deal them out to the minibatches in turn, like
        cards. So minibatches are equal in size, and hold the same steps at any number of ranks.
        """
        epochs = self._config.train.epochs
        minibatches = self._minibatches
        samples_per_env = self._samples_per_env
        sample_count = len(self._envs) * samples_per_env

        # [epoch, env, sample of the env], and then each epoch's deck as [epoch, sample_count].
        epoch_numbers = np.arange(epochs)[:, None, None]
        envs = np.array(self._envs)[:, None]
        sort_keys = uniform(
            self._config.seed, "minibatch", first_update, epoch_numbers, envs, range(samples_per_env)
        )
        first_index_of_env = (envs - self._envs.start) * samples_per_env
        decks = (sort_keys.argsort(axis=-1) + first_index_of_env).reshape(epochs, sample_count)

        # [minibatch, sample]: places in the deck. The deal goes on from where the earlier ranks left it.
        dealt_by_earlier_ranks = self._envs.start * samples_per_env
        first_places = (np.arange(minibatches) - dealt_by_earlier_ranks) % minibatches
        places = first_places[:, None] + minibatches * np.arange(len(self.samples))

        indices = decks[:, np.minimum(places, sample_count - 1)].reshape(epochs * minibatches, -1)
        is_real = np.tile(places < sample_count, (epochs, 1))
        return indices, is_real


def flatten_steps(array: np.ndarray) -> np.ndarray:
    """Reshapes [env, step, ...] to [env * step, ...]."""
    env_count, step_count, *rest = array.shape
    return array.reshape(env_count * step_count, *rest)
