"""Holds the steps that a vector env has taken before their round, since its envs cannot stand still one by one.

That happens where a round is no multiple of the envs, and where an env spends a call on a reset while the others
step. The rows wait here, so that every round still has exactly its own steps of each env, in unbroken order.

Throughout, `envs` has each row's env, and rows are sorted by env and then by time.
"""

import numpy as np

from hvd_rl.specs.rows import NO_STEP, Rows


def cumulative_steps(envs: np.ndarray, rows: Rows) -> np.ndarray:
    """Returns, for each row, how many steps its env has taken up to and including that row."""
    is_step = rows["kind"] != NO_STEP
    steps_per_env = np.bincount(envs[is_step], minlength=envs[-1] + 1)
    steps_of_earlier_envs = steps_per_env.cumsum() - steps_per_env
    return is_step.cumsum() - steps_of_earlier_envs[envs]


class RunAheadBuffer:
    """The rows of a pool's envs that wait for a later round."""

    def __init__(self, env_count: int, frame_stack: int) -> None:
        self.steps_ahead = np.zeros(env_count, np.int64)
        self._frame_stack = frame_stack
        self._first_job_step: int | None = None
        self._waiting_envs = np.zeros(0, np.int64)
        self._waiting_rows: Rows = {}

    def end_of_lockstep(self, steps: range, total_envs: int) -> int:
        """Returns the first job step from `steps.stop` on at which all envs have taken equally many steps.

        All of the job's envs go on to there, so that it does not matter which of them share a vector env.
        """
        if self._first_job_step is None:
            self._first_job_step = steps.start
        return steps.stop + (self._first_job_step - steps.stop) % total_envs

    def exchange(
        self, envs: np.ndarray, rows: Rows, steps_due: np.ndarray, max_steps_ahead: int
    ) -> tuple[np.ndarray, Rows]:
        """Adds new rows, returns the oldest `steps_due` steps of each env, and keeps the rest."""
        envs, rows = self._after_waiting_rows(envs, rows)
        if not len(envs):
            return envs, rows
        early = cumulative_steps(envs, rows) > steps_due[envs]
        self._waiting_envs, self._waiting_rows = _select(envs, rows, early)
        waiting_steps = self._waiting_rows["kind"] != NO_STEP
        self.steps_ahead = np.bincount(self._waiting_envs[waiting_steps], minlength=len(self.steps_ahead))
        too_far_ahead = self.steps_ahead > max_steps_ahead
        if too_far_ahead.any():
            self._drop_waiting_steps(too_far_ahead)
        if not len(self._waiting_envs):
            return envs, rows
        return _select(envs, rows, ~early)

    def _after_waiting_rows(self, envs: np.ndarray, rows: Rows) -> tuple[np.ndarray, Rows]:
        """Returns each env's waiting rows followed by its new ones."""
        if not len(envs):
            return self._waiting_envs, self._waiting_rows
        if not len(self._waiting_envs):
            return envs, rows
        all_envs = np.concatenate([self._waiting_envs, envs])
        order = np.argsort(all_envs, kind="stable")
        all_rows = {name: np.concatenate([self._waiting_rows[name], rows[name]])[order] for name in rows}
        return all_envs[order], all_rows

    def _drop_waiting_steps(self, dropped_envs: np.ndarray) -> None:
        """Drops the waiting steps of the flagged envs.

        An env with longer episodes than its neighbours would otherwise get ahead for ever, with ever older actions.
        Its last frames stay, for the frame stack of its next step. The replay buffer takes the gap for a time limit.
        """
        envs = self._waiting_envs
        rows = self._waiting_rows
        dropped_rows = dropped_envs[envs]
        rows["kind"][dropped_rows] = NO_STEP
        rows["ended"][dropped_rows] = False
        self.steps_ahead[dropped_envs] = 0
        rows_from_end = np.searchsorted(envs, envs, side="right") - np.arange(len(envs))
        kept = ~dropped_rows | (rows_from_end <= self._frame_stack)
        self._waiting_envs, self._waiting_rows = _select(envs, rows, kept)


def _select(envs: np.ndarray, rows: Rows, wanted: np.ndarray) -> tuple[np.ndarray, Rows]:
    indices = wanted.nonzero()[0]
    return envs[indices], {name: column.take(indices, axis=0) for name, column in rows.items()}
