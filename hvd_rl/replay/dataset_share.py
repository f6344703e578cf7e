"""Draws a fixed share of each batch from the log, while the rest comes from the envs' steps (Ball et al., 2023).

A rank's buffer has two *parts*: the envs' streams, and after them the log's. Each part is sampled as if it were the
job's only one, and the two are then mixed.
"""

from dataclasses import dataclass

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.priorities import Priorities

_ENVS, _LOG = range(2)


@dataclass(frozen=True)
class Mixture:
    """How one rank draws in one round. The methods take a `fraction` in [0, 1) for each sample.

    The samples whose fraction is below `log_chance` come from the log. So if each of a batch's samples has its own
    stratum of fractions, the batch has the right share to within one sample.
    """

    mass: float  # this rank's share of the job's batch
    log_chance: float
    # By part:
    rows: np.ndarray
    masses: np.ndarray  # in this rank's buffer
    mean_priorities: np.ndarray  # in the job's buffers

    def _parts(self, fractions: np.ndarray) -> np.ndarray:
        return np.where(fractions < self.log_chance, _LOG, _ENVS)

    def row_ranges(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row and the number of rows of each sample's part, with the streams laid end to end."""
        parts = self._parts(fractions)
        return np.where(parts == _LOG, self.rows[_ENVS], 0), self.rows[parts]

    def of_buffer_mass(self, fractions: np.ndarray) -> np.ndarray:
        """Returns where in the whole buffer's mass each sample lies, as a fraction of that."""
        parts = self._parts(fractions)
        starts = np.array([self.log_chance, 0.0])
        widths = np.array([1 - self.log_chance, self.log_chance])
        within_part = (fractions - starts[parts]) / widths[parts]
        mass_before = np.where(parts == _LOG, self.masses[_ENVS], 0)
        return (mass_before + within_part * self.masses[parts]) / self.masses.sum()

    def relative_priorities(self, fractions: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        """Returns priorities over their part's mean, so that importance weights do not undo the mixing."""
        return priorities / self.mean_priorities[self._parts(fractions)]


class DatasetShare:
    """Works out each round's `Mixture`. The buffer's last stream is the log, which never changes."""

    def __init__(self, buffer: ReplayBuffer, share: float, ranks: Ranks) -> None:
        self._buffer = buffer
        self._shares = np.array([1 - share, share])
        self._ranks = ranks
        self._first_log_slot = len(buffer.arrays["kind"]) - int(buffer.capacities[-1])
        self._log_steps = np.count_nonzero(buffer.usable_slots() >= self._first_log_slot)

    def mixture(self, priorities: Priorities | None) -> Mixture:
        """This is a collective. Until the envs have taken a step, the log fills the whole batch."""
        buffer = self._buffer
        steps = np.array([len(buffer) - self._log_steps, self._log_steps], float)
        masses = steps
        if priorities:
            masses = np.where(steps > 0, priorities.tree.totals_around(self._first_log_slot), 0)
        job_steps, job_masses = np.sum(self._ranks.gather([steps.tolist(), masses.tolist()]), axis=0)
        shares = self._shares if job_masses.all() else np.ones(2)
        weights = shares * _ratios(masses, job_masses)
        stream_rows = buffer.heads - buffer.tails
        return Mixture(
            mass=float(weights.sum()),
            log_chance=float(weights[_LOG] / (weights.sum() or 1)),
            rows=np.array([stream_rows[:-1].sum(), stream_rows[-1]]),
            masses=masses,
            mean_priorities=_ratios(job_masses, job_steps),
        )


def _ratios(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return parts / np.where(wholes > 0, wholes, 1)
