"""Draws a round's batches from one rank's replay buffer, weighted so that the ranks together sample one buffer."""

import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.dataset_share import DatasetShare, Mixture
from hvd_rl.replay.lookahead import with_blank_future, with_future
from hvd_rl.replay.priorities import Priorities
from hvd_rl.replay.sampler import Cadence, LostStepsPlan, Sampler
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.shares import share
from hvd_rl.user_code import describe_exception

ReturnSchedule = Callable[[int, int], tuple[float, int]]  # see `Agent.return_schedule`


class _ShardReport(TypedDict):
    """What each rank tells the others about its draw."""

    mass: float
    lowest: NotRequired[list[float]]  # for each update, the lowest priority that it drew
    highest: NotRequired[float]  # the highest priority that it has seen


class ReplaySampler(Sampler):
    """Samples n-step transitions, uniformly or by priority.

    A rank's buffer is one *shard* of the job's. Its *mass* is its number of transitions, or with prioritized replay
    the sum of their priorities. Here "priority" always means the value after `replay.priority_exponent`.
    """

    batch: ClassVar[Any] = Batch
    name = "replay"
    size_key = "replay.capacity"

    def __init__(
        self,
        buffer: ReplayBuffer,
        config: Config,
        total_updates: int,
        ranks: Ranks,
        return_schedule: ReturnSchedule | None = None,
        future_steps: int = 0,
    ) -> None:
        self.buffer = buffer
        self.batch_size = config.train.batch_size // self.sample_steps(config)
        self.samples = share(self.batch_size, ranks.size, ranks.rank)
        self._config = config
        self._total_updates = total_updates
        self._ranks = ranks
        self._return_schedule = return_schedule
        self._future_steps = future_steps
        self._dataset_share = None
        if config.online and config.replay.dataset_share is not None:
            self._dataset_share = DatasetShare(buffer, config.replay.dataset_share, ranks)
        self._drawn_slots = np.zeros(0, np.int64)  # [update, sample], of the latest draw by priority
        if config.replay.prioritized:
            self.priorities = self._new_priorities(config.replay.priority_exponent)
            self.priorities.admit(buffer.usable_slots())

    @staticmethod
    def cadence(config: Config) -> Cadence:
        replay_ratio = Fraction(config.train.updates_per_env_step).limit_denominator(10**9)
        return Cadence(replay_ratio, warmup_steps=config.train.warmup_env_steps)

    @staticmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        env_count = config.actors.envs
        return [len(share(config.replay.capacity, env_count, env)) for env in range(env_count)]

    def plan_for_lost_steps(self, saved: int, held: int, complete: bool) -> LostStepsPlan | None:
        if held >= saved or not self._config.online:
            return None
        pause_steps = max(min(self._config.train.warmup_env_steps, saved) - held, 0)
        meanwhile = f"Updates pause for {pause_steps:,} steps" if pause_steps else "Training goes on"
        return LostStepsPlan(
            f"{saved - held:,} of the replay's {saved:,} transitions are missing: their files are not "
            f"where this job's ranks can read them. {meanwhile} while it refills.",
            pause_steps=pause_steps,
        )

    def draw(self, updates: range) -> Transitions | None:
        """Returns this rank's samples. Together they weigh the shard's share of the job's mass.

        With prioritized replay, each weight is then multiplied by the sample's importance weight.
        """
        update_numbers = np.array(updates)[:, None]  # [update, 1]
        sample_numbers = np.array(self.samples)  # [sample]
        shape = (len(updates), len(self.samples))  # of all other arrays here
        mixture = self._dataset_share.mixture(self.priorities) if self._dataset_share else None
        buffer_mass = self.priorities.tree.total if self.priorities else len(self.buffer)
        mass = mixture.mass if mixture else buffer_mass
        report = _ShardReport(mass=mass)
        drawn_priorities = np.ones(shape)
        seed = self._config.seed
        if not mass:
            self._drawn_slots = np.zeros(0, np.int64)
        elif self.priorities:
            fractions = _stratified(seed, "sample", update_numbers, sample_numbers)
            self._drawn_slots = self.priorities.tree.find(
                mixture.of_buffer_mass(fractions) if mixture else fractions
            )
            streams, positions = self.buffer.locate(self._drawn_slots)
            drawn_priorities = self.priorities.tree.weights[self._drawn_slots].astype(np.float64)
            if mixture:
                drawn_priorities = mixture.relative_priorities(fractions, drawn_priorities)
            report["lowest"] = drawn_priorities.min(axis=1).tolist()
            report["highest"] = self.priorities.highest
        else:
            streams, positions = _draw_uniformly(self.buffer, seed, update_numbers, sample_numbers, mixture)

        shards: list[_ShardReport] = [shard for shard in self._ranks.gather(report) if shard["mass"]]
        if not shards:
            return None
        job_mass = sum(shard["mass"] for shard in shards)
        weight = np.full(shape, mass / job_mass / len(self.samples))
        if self.priorities:
            weight *= self._importance_weights(drawn_priorities, shards, update_numbers)
            self.priorities.highest = max(shard["highest"] for shard in shards)

        # An empty shard still takes part in the updates, with filler of weight 0.
        drawn = self._cut(streams, positions, updates) if mass else self._blank(shape)
        drawn.columns["weight"] = weight.astype(np.float32)
        return drawn

    def update_priorities(self, errors: np.ndarray, whole: bool = True) -> None:
        if not self.priorities or not self._drawn_slots.size:
            return
        # Offline, the rest of a stopped round has to be drawn from the same priorities as it would have been.
        defer = not whole and not self._config.online
        self.priorities.update(self._drawn_slots[: len(errors)], errors, defer=defer)

    def _importance_weights(
        self, drawn_priorities: np.ndarray, shards: list[_ShardReport], update_numbers: np.ndarray
    ) -> np.ndarray:
        """Returns (N * P(i)) ** -beta over its maximum in the job's batch, as [update, sample].

        The number of transitions N and the job's mass cancel in that ratio, which leaves only priorities.
        """
        settings = self._config.replay
        beta = np.interp(
            update_numbers, [0, self._total_updates], [settings.initial_beta, settings.final_beta]
        )
        lowest_in_batch = np.min([shard["lowest"] for shard in shards], axis=0)
        return (lowest_in_batch[:, None] / drawn_priorities) ** beta

    # `SequenceReplay` overrides these three, to sample sequences in place of transitions.

    def _new_priorities(self, exponent: float) -> Priorities:
        return Priorities(self.buffer, exponent)

    def _cut(self, streams: np.ndarray, positions: np.ndarray, updates: range) -> Transitions:
        """Returns the samples that these drawn steps stand for."""
        agent = self._config.agent
        assert isinstance(agent, OffPolicySettings)
        if self._return_schedule:
            drawn = self._scheduled_transitions(streams, positions, updates)
        else:
            drawn = self.buffer.transitions(streams, positions, agent.gamma, agent.n_step, agent.reward_clip)
        if self._future_steps:
            return with_future(drawn, self.buffer, streams, positions, self._future_steps)
        return drawn

    def _blank(self, shape: tuple[int, ...]) -> Transitions:
        blank = self.buffer.blank_transitions(shape)
        return with_blank_future(blank, self.buffer, self._future_steps) if self._future_steps else blank

    def _scheduled_transitions(
        self, streams: np.ndarray, positions: np.ndarray, updates: range
    ) -> Transitions:
        """Returns transitions whose discount and length are those of their update."""
        clip = self._config.agent.reward_clip
        batches = [
            self.buffer.transitions(streams[place], positions[place], *self._gamma_and_n_step(update), clip)
            for place, update in enumerate(updates)
        ]
        return Transitions(
            columns={
                name: np.stack([batch.columns[name] for batch in batches]) for name in batches[0].columns
            },
            frames={name: np.stack([batch.frames[name] for batch in batches]) for name in batches[0].frames},
        )

    def _gamma_and_n_step(self, update: int) -> tuple[float, int]:
        assert self._return_schedule
        place = f"agent.name: {self._config.agent.name}: return_schedule"
        try:
            gamma, n_step = self._return_schedule(update, self._total_updates)
            is_valid = 0 <= gamma <= 1 and isinstance(n_step, numbers.Integral) and n_step >= 1
        except Exception as error:
            raise InputError(f"{place} raised {describe_exception(error)}") from None
        if not is_valid:
            raise InputError(
                f"{place} returned {gamma} and {n_step} for update {update:,}. It has to return a discount "
                "from 0 to 1, and a whole number of steps above 0."
            )
        return float(gamma), int(n_step)


def _stratified(
    seed: int, purpose: str, update_numbers: np.ndarray, sample_numbers: np.ndarray
) -> np.ndarray:
    """Returns fractions, as [update, sample]. Each sample of a batch has its own equal stratum of [0, 1)."""
    strata = len(sample_numbers)
    return (np.arange(strata) + uniform(seed, purpose, update_numbers, sample_numbers)) / strata


def _draw_uniformly(
    buffer: ReplayBuffer,
    seed: int,
    update_numbers: np.ndarray,
    sample_numbers: np.ndarray,
    mixture: Mixture | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the streams and positions of usable steps, as [update, sample].

    It draws among all rows, or those of each sample's part of the `mixture`, as if the streams lay end to end. It
    draws again where a row is not usable.
    """
    stream_ends = np.cumsum(buffer.heads - buffer.tails)
    first_rows, row_counts = np.array(0), stream_ends[-1]
    if mixture:
        first_rows, row_counts = mixture.row_ranges(
            _stratified(seed, "source", update_numbers, sample_numbers)
        )
    update_numbers, sample_numbers, first_rows, row_counts = np.broadcast_arrays(
        update_numbers, sample_numbers, first_rows, row_counts
    )
    streams, positions = np.zeros((2, *update_numbers.shape), np.int64)
    pending = np.ones(update_numbers.shape, bool)
    attempt = 0
    while pending.any():
        fractions = uniform(seed, "sample", update_numbers[pending], sample_numbers[pending], attempt)
        row_indices = first_rows[pending] + (fractions * row_counts[pending]).astype(np.int64)
        new_streams = np.searchsorted(stream_ends, row_indices, side="right")
        rows_before_head = stream_ends[new_streams] - row_indices
        new_positions = buffer.heads[new_streams] - rows_before_head
        streams[pending] = new_streams
        positions[pending] = new_positions
        pending[pending.copy()] = ~buffer.usable(new_streams, new_positions)
        attempt += 1
    return streams, positions
