"""Draws a round's batches from one rank's shard, weighted so that the ranks together sample one buffer."""

from fractions import Fraction
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.priorities import Priorities
from hvd_rl.replay.sampler import Cadence, Sampler, Setback
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.shares import share


class ReplaySampler(Sampler):
    batch, name, size_key = Batch, "replay", "replay.capacity"

    def __init__(self, buffer: ReplayBuffer, config: Config, total_updates: int, ranks: Ranks) -> None:
        self.buffer, self._config, self._total_updates, self._ranks = buffer, config, total_updates, ranks
        self.batch_size = config.train.batch_size // self.sample_steps(config)
        self.samples = share(self.batch_size, ranks.size, ranks.rank)
        self._drawn = np.zeros(0, np.int64)
        if config.replay.prioritized:
            self.priorities = self._new_priorities(config.replay.priority_exponent)
            self.priorities.admit(buffer.usable_slots())

    @staticmethod
    def cadence(config: Config) -> Cadence:
        ratio = Fraction(config.train.updates_per_env_step).limit_denominator(10**9)
        return Cadence(ratio, config.train.warmup_env_steps)

    @staticmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        return [
            len(share(config.replay.capacity, config.actors.envs, env)) for env in range(config.actors.envs)
        ]

    def setback(self, saved: int, held: int, complete: bool) -> Setback | None:
        if held >= saved or not self._config.online:
            return None
        short = max(min(self._config.train.warmup_env_steps, saved) - held, 0)
        cure = f"Updates pause for {short:,} steps" if short else "Training goes on"
        return Setback(
            f"{saved - held:,} of the replay's {saved:,} transitions are missing: their files are not "
            f"where this job's ranks can read them. {cure} while it refills.",
            pause_steps=short,
        )

    def draw(self, updates: range) -> Transitions | None:
        """A sample on rank r weighs (m_r / M) / b_r: its share of all transitions or priority, over its batch."""
        numbers, samples = np.array(updates)[:, None], np.array(self.samples)
        mass = self.priorities.tree.total if self.priorities else len(self.buffer)
        own = np.ones((len(numbers), len(samples)))
        if not mass:  # an empty shard takes part with weight 0
            streams = positions = np.zeros(own.shape, np.int64)
            self._drawn = streams[:0]
        elif self.priorities:
            within = uniform(self._config.seed, "sample", numbers, samples)
            self._drawn = self.priorities.tree.find((np.arange(len(samples)) + within) / len(samples))
            own = self.priorities.tree.weights[self._drawn].astype(np.float64)
            streams, positions = self.buffer.locate(self._drawn)
        else:
            streams, positions = draw_uniformly(self.buffer, self._config.seed, numbers, samples)

        report: dict[str, Any] = {"mass": mass}
        if self.priorities and mass:
            report |= {"lowest": own.min(1).tolist(), "highest": self.priorities.highest}
        reports = [report for report in self._ranks.gather(report) if report["mass"]]
        if not reports:
            return None
        weight = np.full(own.shape, mass / sum(report["mass"] for report in reports) / len(samples))
        if self.priorities:
            # (N P(i)) ** -beta over its maximum in the job's batch, in which N and M cancel.
            lowest = np.min([report["lowest"] for report in reports], axis=0)
            weight *= (lowest[:, None] / own) ** self._beta(numbers)
            self.priorities.highest = max(report["highest"] for report in reports)
        drawn = self._cut(streams, positions) if mass else self._blank(own.shape)
        drawn.columns["weight"] = weight.astype(np.float32)
        return drawn

    def _new_priorities(self, exponent: float) -> Priorities:
        return Priorities(self.buffer, exponent)

    def _cut(self, streams: np.ndarray, positions: np.ndarray) -> Transitions:
        agent = self._config.agent
        assert isinstance(agent, OffPolicySettings)
        return self.buffer.transitions(streams, positions, agent.gamma, agent.n_step, agent.reward_clip)

    def _blank(self, shape: tuple[int, ...]) -> Transitions:
        return self.buffer.blank_transitions(shape)

    def learned(self, errors: np.ndarray, whole: bool = True) -> None:
        if self.priorities and self._drawn.size:
            # Offline, the rest of a stopped round has to be drawn as it would have been.
            self.priorities.update(
                self._drawn[: len(errors)], errors, defer=not (whole or self._config.online)
            )

    def _beta(self, updates: np.ndarray) -> np.ndarray:
        settings = self._config.replay
        return np.interp(updates, [0, self._total_updates], [settings.initial_beta, settings.final_beta])


def draw_uniformly(
    buffer: ReplayBuffer, seed: int, numbers: np.ndarray, samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws among all rows, and again for those that complete no transition."""
    ends = np.cumsum(buffer.heads - buffer.tails)
    numbers, samples = np.broadcast_arrays(numbers, samples)
    streams, positions = np.zeros((2, *numbers.shape), np.int64)
    wanted, attempt = np.ones(numbers.shape, bool), 0
    while wanted.any():
        fractions = uniform(seed, "sample", numbers[wanted], samples[wanted], attempt)
        rows = (fractions * ends[-1]).astype(np.int64)
        found = np.searchsorted(ends, rows, side="right")
        at = buffer.heads[found] - (ends[found] - rows)
        streams[wanted], positions[wanted] = found, at
        wanted[wanted.copy()] = ~buffer.usable(found, at)
        attempt += 1
    return streams, positions
