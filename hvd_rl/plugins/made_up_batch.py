"""Makes up a batch of the right form, so that the user's loss can be called before there is any data."""

from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.networks.network import Network
from hvd_rl.replay.lookahead import FUTURE_ACTION, FUTURE_OBSERVATION, FUTURE_VALID
from hvd_rl.specs.rows import Batch, Column, RolloutBatch, last_steps
from hvd_rl.specs.spaces import Field

_OBSERVATIONS = ("observation", "next_observation")
_MASKS = ("mask", "next_mask")


def made_up_columns(network: Network, size: int) -> dict[str, Any]:
    """Returns the columns of `size` random samples, which are the same on every rank."""
    maker = _ColumnMaker(network, size)
    if network.recurrent:
        return maker.one_step_sequences(network.recurrent.size)
    agent = network.agent
    columns = {name: maker.column(name) for name in (*agent.sampler.batch._fields, *agent.columns)}
    if agent.needs_next_action:
        columns |= maker.next_action()
    if agent.future_steps:
        columns |= maker.future(agent.future_steps)
    return columns


class _ColumnMaker:
    def __init__(self, network: Network, size: int) -> None:
        self._network = network
        self._size = size
        self._generator = np.random.default_rng(0)

    def column(self, name: str) -> Any:
        """Returns one column of a batch of single steps."""
        task = self._network.task
        if name in _OBSERVATIONS:
            stacks = [tf.constant(self._frames(field)) for field in task.observation.fields]
            return task.observation.join_frames(stacks, tf)
        if name in _MASKS:
            return tf.ones((self._size, task.action.count), bool)
        form: Column | Field = self._network.agent.columns.get(name, Column((), "float32"))
        if name == "action":
            form = task.action.field
        values = self._generator.random((self._size, *form.shape))
        if name == "action" and not task.action.low:
            counts = task.action.choice_counts
            choices = values.reshape(self._size, -1)[:, : len(counts)]
            choices[:] = np.floor(choices * counts)
        return tf.constant(values.astype(form.dtype))

    def next_action(self) -> dict[str, tf.Tensor]:
        return {"next_action": self.column("action"), "has_next_action": tf.ones(self._size, bool)}

    def future(self, steps: int) -> dict[str, Any]:
        def for_each_step(name: str) -> Any:
            return tf.nest.map_structure(
                lambda *leaves: tf.stack(leaves, 1), *(self.column(name) for _ in range(steps))
            )

        return {
            FUTURE_OBSERVATION: for_each_step("observation"),
            FUTURE_ACTION: for_each_step("action"),
            FUTURE_VALID: tf.ones((self._size, steps), bool),
        }

    def one_step_sequences(self, state_size: int) -> dict[str, Any]:
        """Returns the columns of a `SequenceBatch`, followed by those of its steps."""
        network, size = self._network, self._size
        from_replay = not network.agent.sampler.on_policy
        time = 1 + network.settings_of(OffPolicySettings).n_step if from_replay else 1
        last = last_steps(self.column("action").numpy(), self._generator.random(size), np.ones(size, bool))
        sequences = {
            "frames": tuple(
                np.stack([self._frames(field) for _ in range(time)], 1)
                for field in network.task.observation.fields
            ),
            "state": self._generator.random((size, state_size), np.float32),
            "last": last[:, None].repeat(time, 1),
            "carried": np.tile(np.arange(time) > 0, (size, 1)),
            "origin": np.tile(np.arange(time) == 0, (size, 1)),
            "share": np.ones((size, 1), np.float32),
        }
        if from_replay:
            sequences["successor"] = np.ones((size, 1), np.int32)
        step_fields = Batch._fields if from_replay else RolloutBatch._fields
        names = [name for name in step_fields if name not in _OBSERVATIONS]
        steps = {name: self.column(name)[:, None] for name in (*names, *network.agent.columns)}
        if network.agent.needs_next_action:
            steps |= {name: column[:, None] for name, column in self.next_action().items()}
        return steps | tf.nest.map_structure(tf.constant, sequences)

    def _frames(self, field: Field) -> np.ndarray:
        """Returns [size, frame_stack, *shape] values that the field could have."""
        fractions = self._generator.random((self._size, self._network.frame_stack, *field.shape))
        if field.counts:
            choices = np.floor(fractions * np.reshape(field.counts, field.shape))
            values = choices + np.reshape(field.starts, field.shape)
        elif field.dtype == "bool":
            values = fractions > 0.5
        elif field.dtype == "uint8":
            values = fractions * field.high
        else:
            values = fractions * 2
        return values.astype(field.dtype)
