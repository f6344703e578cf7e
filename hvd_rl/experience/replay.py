"""Draws a round's batches from one rank's shard, weighted so that the ranks together sample one buffer."""

from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.experience.priorities import Priorities
from hvd_rl.experience.store import Store, Transitions
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import Rows
from hvd_rl.specs.shares import share


class Replay:
    def __init__(self, store: Store, config: Config, total_updates: int, ranks: Ranks) -> None:
        self.store, self._config, self._total_updates, self._ranks = store, config, total_updates, ranks
        # This rank's samples, as places in the job's batch.
        self.samples = share(config.train.batch_size, ranks.size, ranks.rank)
        self.batch_size = config.train.batch_size
        self.priorities = None
        self._drawn = np.zeros(0, np.int64)
        if config.replay.prioritized:
            self.priorities = Priorities(store, config.replay.priority_exponent)
            self.priorities.admit(store.usable_slots())

    def add(self, streams: np.ndarray, rows: Rows) -> None:
        slots = self.store.append(streams, rows)
        if self.priorities:
            self.priorities.admit(slots)

    def draw(self, updates: range) -> Transitions | None:
        """Arrays of [update, sample], with each sample's `weight`; None if no rank has a transition.

        A sample on rank r weighs (m_r / M) / b_r: the rank's share of all transitions or of all priority,
        over its batch. Every rank has to call this, because the shares are exchanged.
        """
        numbers, samples = np.array(updates)[:, None], np.array(self.samples)
        mass = self.priorities.tree.total if self.priorities else len(self.store)
        own = np.ones((len(numbers), len(samples)))
        if not mass:  # an empty shard takes part with weight 0
            streams = positions = np.zeros(own.shape, np.int64)
            self._drawn = streams[:0]
        elif self.priorities:
            within = uniform(self._config.seed, "sample", numbers, samples)
            self._drawn = self.priorities.tree.find((np.arange(len(samples)) + within) / len(samples))
            own = self.priorities.tree.weights[self._drawn].astype(np.float64)
            streams, positions = self.store.locate(self._drawn)
        else:
            streams, positions = self._draw_uniformly(numbers, samples)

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
        agent = self._config.agent
        drawn = (
            self.store.transitions(streams, positions, agent.gamma, agent.n_step, agent.reward_clip)
            if mass
            else self.store.blank_transitions(own.shape)
        )
        drawn.columns["weight"] = weight.astype(np.float32)
        return drawn

    def learned(self, errors: np.ndarray) -> None:
        """The priorities from the updates that ran, which may be fewer than were drawn."""
        if self.priorities and self._drawn.size:
            self.priorities.update(self._drawn[: len(errors)], errors)

    def _beta(self, updates: np.ndarray) -> np.ndarray:
        settings = self._config.replay
        return np.interp(updates, [0, self._total_updates], [settings.initial_beta, settings.final_beta])

    def _draw_uniformly(self, numbers: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws among all rows, and again for those that complete no transition."""
        store = self.store
        ends = np.cumsum(store.heads - store.tails)
        numbers, samples = np.broadcast_arrays(numbers, samples)
        streams, positions = np.zeros((2, *numbers.shape), np.int64)
        wanted, attempt = np.ones(numbers.shape, bool), 0
        while wanted.any():
            fractions = uniform(self._config.seed, "sample", numbers[wanted], samples[wanted], attempt)
            rows = (fractions * ends[-1]).astype(np.int64)
            found = np.searchsorted(ends, rows, side="right")
            at = store.heads[found] - (ends[found] - rows)
            streams[wanted], positions[wanted] = found, at
            wanted[wanted.copy()] = ~store.usable(found, at)
            attempt += 1
        return streams, positions
