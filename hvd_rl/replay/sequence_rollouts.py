"""Serves the latest round to an agent with memory, as sequences of each env's consecutive steps."""

import numpy as np

from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import Transitions
from hvd_rl.replay.histories import stored_last_steps, stored_states
from hvd_rl.replay.rollout_sampler import RolloutSampler
from hvd_rl.replay.sampler import sequence_steps
from hvd_rl.specs.rows import MEMORY, Rows, SequenceBatch


class SequenceRollouts(RolloutSampler):
    """A sequence starts from the state that acting had. It has no final observations, so no step is padding.

    An episode's steps have no gap within a round, since a vector env's surplus is dropped only between rounds.

    Its `estimate` takes a sequence's length and gives a function of each step's frame slots, mask, action, last
    step, whether the state is carried into it, and stored state. That also returns the `state` after each step.
    """

    batch = SequenceBatch  # type: ignore[assignment]

    @staticmethod
    def sample_steps(config: Config) -> int:
        return sequence_steps(config, config.train.round_env_steps // config.actors.envs)

    def _history(self, slots: np.ndarray) -> Rows:
        """Of the steps whose observations lie in these slots [env, step]."""
        first = np.arange(self._steps) % self._length == 0
        return {
            "last": stored_last_steps(self.buffer, slots),
            "carried": (self.buffer.arrays["depth"][slots] > 0) & ~first,
            "origin": np.broadcast_to(first, slots.shape),
        }

    def _states(self, slots: np.ndarray) -> np.ndarray:
        return stored_states(self.buffer, slots, self.buffer.arrays[MEMORY].shape[1])

    def _estimates(self, step: Rows, frames: Rows, ends: np.ndarray) -> Rows:
        seen, following = frames["observation"], frames["next_observation"][ends]
        history, states = self._history(seen[..., -1]), self._states(seen[..., -1])
        columns = seen, step["mask"], step["action"], history["last"], history["carried"], states
        now = self._estimate(self._length)(*(own.reshape(ends.size, *own.shape[2:]) for own in columns))
        last, carried = stored_last_steps(self.buffer, following[:, -1]), np.zeros(len(following), bool)
        later = self._estimate(1)(
            following,
            step["next_mask"][ends],
            step["action"][ends],
            last,
            carried,
            now.pop("state")[ends.ravel()],
        )
        return {name: np.concatenate([column, later[name]]) for name, column in now.items()}

    def _as_samples(self, columns: Rows, slots: np.ndarray) -> Transitions:
        share = np.full(slots.shape[:2], 1 / self._length, np.float32)
        columns = columns | self._history(slots[..., -1]) | {"share": share}
        columns = {name: own.reshape(-1, self._length, *own.shape[2:]) for name, own in columns.items()}
        slots = slots.reshape(-1, self._length, slots.shape[-1])
        return Transitions(columns | {"state": self._states(slots[:, 0, -1])}, {"frames": slots})
