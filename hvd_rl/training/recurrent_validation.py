"""The steps on which a policy with memory is validated, each with what the policy recalls of those before."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.config.settings import Config
from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import Recalled
from hvd_rl.networks.recurrent.unrolling import end_to_end, unrolled
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.sequence_replay import Windows
from hvd_rl.specs.rows import History, Rows

_SEQUENCES_A_CALL = 16


class RecalledSteps:
    """About `most` steps, in evenly spaced sequences that are cut and burned in as those of training are."""

    def __init__(
        self,
        config: Config,
        network: Network,
        buffer: ReplayBuffer,
        most: int,
        measure: Callable[..., dict[str, tf.Tensor]],
        frames_at: Callable[[np.ndarray], Any],
    ) -> None:
        """`measure` takes (observation, mask, action)."""
        assert network.recurrent is not None
        windows = replace(Windows.of(buffer, config, network.recurrent.size), n_step=1)
        slots = buffer.usable_slots()
        slots = slots[:: max(windows.steps, -(-len(slots) * windows.steps // most))]
        self._columns, frames = windows.cut(*buffer.locate(slots))
        self._slots, self._frames_at, self._counts = frames["frames"], frames_at, self._columns["share"] > 0
        self.steps = {name: self._columns[name][self._counts] for name in ("action", "reward", "discount")}

        def both(frames: Any, columns: dict[str, tf.Tensor]) -> list[dict[str, tf.Tensor]]:
            states = unrolled(network, frames, History(*map(columns.get, History._fields)), windows.burn_in)
            return [
                measure(Recalled(own, own), end_to_end(columns[mask]), end_to_end(columns["action"]))
                for own, mask in [
                    (end_to_end(states[:, :-1]), "mask"),
                    (end_to_end(states[:, 1:]), "next_mask"),
                ]
            ]

        self._both = compiled(both, xla=False, eager=config.train.eager)

    def measured(self) -> tuple[Rows, Rows]:
        """At each step's observation, and at the next."""
        count, parts = len(self._slots), []
        for start in range(0, count, _SEQUENCES_A_CALL):
            own = np.minimum(np.arange(start, start + _SEQUENCES_A_CALL), count - 1)
            inputs = (
                self._frames_at(self._slots[own]),
                {name: each[own] for name, each in self._columns.items()},
            )
            parts.append(self._both(*tf.nest.map_structure(tf.convert_to_tensor, inputs)))
        kept = np.flatnonzero(self._counts)
        now, later = tf.nest.map_structure(lambda *pieces: np.concatenate(pieces)[kept], *parts)
        return now, later
