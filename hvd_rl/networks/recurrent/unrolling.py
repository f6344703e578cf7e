"""Runs a recurrent network along stored sequences, and lays their steps out as an ordinary batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import Recalled
from hvd_rl.specs.rows import History, SequenceBatch


def end_to_end(column: tf.Tensor) -> tf.Tensor:
    """Reshapes [batch, time, ...] to [batch * time, ...]."""
    return tf.reshape(column, [-1, *column.shape[2:]])


def unrolled(network: Network, frames: Sequence[tf.Tensor], history: History, burn_in: int = 0) -> tf.Tensor:
    """Returns the cells' states [batch, time - burn_in, size].

    `frames` has [batch, time, frame_stack, *shape] for each field of the observation.
    """
    core = network.recurrent
    assert core is not None
    sequences = history.last.shape[0]

    def drive(time: slice) -> list[tf.Tensor]:
        stacks = [end_to_end(field_frames[:, time]) for field_frames in frames]
        features = network.cell_inputs(network.task.observation.join_frames(stacks, tf))
        by_cell = core.drive(features, end_to_end(history.last[:, time]))
        return [tf.reshape(flat, [sequences, -1, flat.shape[-1]]) for flat in by_cell]

    driven = drive(slice(burn_in, None))
    if burn_in:  # in a call of its own, so that the torso's backward pass leaves it out
        by_cell = zip(drive(slice(burn_in)), driven, strict=True)
        driven = [tf.concat([tf.stop_gradient(burnt_in), trained], 1) for burnt_in, trained in by_cell]
    return core.unroll(driven, history, burn_in)


def recalled_steps(online: Network, target: Network | None, batch: Any) -> dict[str, Any]:
    """Returns a `SequenceBatch`'s columns as [batch * steps, ...], with the networks' states as the observations."""
    columns = batch._asdict()
    history = History(*(columns[name] for name in History._fields))
    successor = columns.pop("successor", None)  # only a batch from replay has next observations
    steps = batch.share.shape[1]
    steps_beyond = 0 if successor is None else online.settings_of(OffPolicySettings).n_step
    burn_in = batch.last.shape[1] - steps - steps_beyond

    online_states = unrolled(online, batch.frames, history, burn_in)
    target_states = online_states
    if target is not None:
        target_states = tf.stop_gradient(unrolled(target, batch.frames, history, burn_in))

    flat = {name: end_to_end(column) for name, column in columns.items() if name not in SequenceBatch._fields}
    flat["observation"] = Recalled(end_to_end(online_states[:, :steps]), end_to_end(target_states[:, :steps]))
    if successor is not None:
        flat["next_observation"] = Recalled(
            end_to_end(tf.gather(online_states, successor, batch_dims=1)),
            end_to_end(tf.gather(target_states, successor, batch_dims=1)),
        )
    return flat


def along_sequences(
    network: Network, estimate: Callable[..., dict[str, tf.Tensor]], steps: int
) -> Callable[..., dict[str, tf.Tensor]]:
    """Returns a form of `estimate(observation, mask, action)` for sequences of `steps` that lie end to end.

    It takes the sequences' history as further columns, and adds the cells' states to its result as `state`.
    """
    core = network.recurrent
    assert core is not None

    def by_sequence(column: tf.Tensor) -> tf.Tensor:
        return tf.reshape(column, [-1, steps, *column.shape[1:]])

    def estimate_sequences(
        observation: Any,
        mask: tf.Tensor,
        action: tf.Tensor,
        last_step: tf.Tensor,
        carried: tf.Tensor,
        state: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        features = network.cell_inputs(observation)
        if steps == 1:
            states = core.step(features, tf.concat([state, last_step], 1))
        else:
            history = History(
                state=state[::steps],
                last=None,
                carried=by_sequence(carried),
                origin=tf.range(steps)[None] == 0,
            )
            driven = [by_sequence(flat) for flat in core.drive(features, last_step)]
            states = end_to_end(core.unroll(driven, history, burn_in=0))
        return estimate(Recalled(states, states), mask, action) | {"state": states}

    return estimate_sequences
