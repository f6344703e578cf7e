"""Serves the latest round to a recurrent on-policy agent, as sequences of each env's consecutive steps."""

import numpy as np

from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import Transitions
from hvd_rl.replay.recurrent_inputs import stored_last_steps, stored_states
from hvd_rl.replay.rollout_sampler import RolloutSampler, flatten_steps
from hvd_rl.replay.sampler import sequence_steps
from hvd_rl.specs.rows import RECURRENT_STATE, Rows, SequenceBatch


class SequenceRollouts(RolloutSampler):
    """Samples sequences, each of which starts from the recurrent state that acting had.

    A sequence leaves out the final observations of episodes, so none of its steps is padding. Nor has an episode
    a gap within a round, since a vector env's surplus steps are dropped only between rounds.

    Here `estimate` takes the length of the sequences, and returns a function of flat arrays: each step's frame
    slots, mask, action, last step, whether the state is carried into it, and stored state. Among that function's
    columns is the `state` after each step.
    """

    batch = SequenceBatch

    @staticmethod
    def sample_steps(config: Config) -> int:
        steps_per_env = config.train.round_env_steps // config.actors.envs
        return sequence_steps(config, steps_per_env)

    def _estimates(self, steps: Transitions, ends: np.ndarray) -> Rows:
        """Unrolls the network along each sequence, and then for one more step to the successors of the `ends`."""
        columns, frames = steps
        slots = frames["observation"][..., -1]
        history = self._history(slots)
        at_steps = self._estimate(self._steps_per_sample)(
            flatten_steps(frames["observation"]),
            flatten_steps(columns["mask"]),
            flatten_steps(columns["action"]),
            flatten_steps(history["last"]),
            flatten_steps(history["carried"]),
            flatten_steps(self._stored_states(slots)),
        )

        # Each successor is a sequence of its own, which starts from the state after its step.
        states_after_ends = at_steps.pop("state")[ends.ravel()]
        successor_frames = frames["next_observation"][ends]
        none_carried = np.zeros(len(successor_frames), bool)
        at_successors = self._estimate(1)(
            successor_frames,
            columns["next_mask"][ends],
            columns["action"][ends],
            stored_last_steps(self.buffer, successor_frames[:, -1]),
            none_carried,
            states_after_ends,
        )
        return {name: np.concatenate([column, at_successors[name]]) for name, column in at_steps.items()}

    def _as_samples(self, columns: Rows, frame_slots: np.ndarray) -> Transitions:
        """Rearranges [env, step, ...] as [sequence, time, ...], and adds the other fields of a `SequenceBatch`."""
        length = self._steps_per_sample
        slots = frame_slots[..., -1]
        columns = columns | self._history(slots) | {"share": np.full(slots.shape, 1 / length, np.float32)}
        columns = {name: column.reshape(-1, length, *column.shape[2:]) for name, column in columns.items()}
        frame_slots = frame_slots.reshape(-1, length, self.buffer.frame_stack)
        first_slots = frame_slots[:, 0, -1]
        columns["state"] = self._stored_states(first_slots)
        return Transitions(columns, {"frames": frame_slots})

    def _history(self, slots: np.ndarray) -> Rows:
        """Returns the fields of a `History` but its `state`, for the observations in these slots, [env, step]."""
        starts_sequence = np.arange(self._steps_per_env) % self._steps_per_sample == 0
        mid_episode = self.buffer.arrays["depth"][slots] > 0
        return {
            "last": stored_last_steps(self.buffer, slots),
            "carried": mid_episode & ~starts_sequence,
            "origin": np.broadcast_to(starts_sequence, slots.shape),
        }

    def _stored_states(self, slots: np.ndarray) -> np.ndarray:
        state_size = self.buffer.arrays[RECURRENT_STATE].shape[1]
        return stored_states(self.buffer, slots, state_size)
