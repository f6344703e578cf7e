"""Runs a network with memory along stored sequences, and lays their steps out as an ordinary batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import Recalled
from hvd_rl.specs.rows import History, SequenceBatch


def end_to_end(column: tf.Tensor) -> tf.Tensor:
    """[batch, time, ...] to [batch * time, ...]."""
    return tf.reshape(column, [-1, *column.shape[2:]])


def unrolled(network: Network, frames: Any, history: History, burn_in: int = 0) -> tf.Tensor:
    """The cells' states [batch, time - burn_in, size], from each field's [batch, time, frame_stack, *shape]."""
    assert network.recurrent is not None
    memory, spec, count = network.recurrent, network.task.observation, history.last.shape[0]

    def driven(time: slice) -> list[tf.Tensor]:
        observation = spec.join_frames([end_to_end(leaf[:, time]) for leaf in frames], tf)
        each = memory.drive(network.cell_inputs(observation), end_to_end(history.last[:, time]))
        return [tf.reshape(own, [count, -1, own.shape[-1]]) for own in each]

    each = driven(slice(burn_in, None))
    if burn_in:  # in a call of its own, so that the torso's backward pass leaves it out
        early = driven(slice(burn_in))
        each = [
            tf.concat([tf.stop_gradient(first), rest], 1) for first, rest in zip(early, each, strict=True)
        ]
    return memory.unroll(each, history, burn_in)


def recalled_steps(online: Network, target: Network | None, batch: Any) -> dict[str, Any]:
    """The columns of a `SequenceBatch` as [batch * steps, ...], with what the networks recall as observations."""
    steps, columns = batch.share.shape[1], batch._asdict()
    history, successor = History(*(columns[name] for name in History._fields)), columns.pop("successor", None)
    burn_in = batch.last.shape[1] - steps - (0 if successor is None else online.settings.n_step)
    own = unrolled(online, batch.frames, history, burn_in)
    states = (
        own,
        own if target is None else tf.stop_gradient(unrolled(target, batch.frames, history, burn_in)),
    )
    flat = {name: end_to_end(column) for name, column in columns.items() if name not in SequenceBatch._fields}
    flat["observation"] = Recalled(*(end_to_end(each[:, :steps]) for each in states))
    if successor is not None:
        later = (tf.gather(each, successor, batch_dims=1) for each in states)
        flat["next_observation"] = Recalled(*map(end_to_end, later))
    return flat


def along_sequences(
    network: Network, estimate: Callable[..., dict[str, tf.Tensor]], steps: int
) -> Callable[..., dict[str, tf.Tensor]]:
    """`estimate` of (observation, mask, action), for sequences of `steps` that lie end to end."""
    assert network.recurrent is not None
    memory = network.recurrent

    def by_sequence(column: tf.Tensor) -> tf.Tensor:
        return tf.reshape(column, [-1, steps, *column.shape[1:]])

    def estimated(
        observation: Any,
        mask: tf.Tensor,
        action: tf.Tensor,
        last: tf.Tensor,
        carried: tf.Tensor,
        state: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        features = network.cell_inputs(observation)
        if steps == 1:
            states = memory.step(features, tf.concat([state, last], 1))
        else:
            history = History(state[::steps], None, by_sequence(carried), tf.range(steps)[None] == 0)
            states = end_to_end(
                memory.unroll(list(map(by_sequence, memory.drive(features, last))), history, 0)
            )
        return estimate(Recalled(states, states), mask, action) | {"state": states}

    return estimated
