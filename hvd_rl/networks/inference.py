"""Runs a network over many stored observations, in batches of one size so that it is traced once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.network import Network

_MAX_BATCH_BYTES = 4 << 20
_MAX_BATCH = 1024


class BatchedInference:
    """`function` maps (observation, *columns) to a dict of tensors with a leading batch axis."""

    def __init__(
        self,
        network: Network,
        function: Callable[..., dict[str, tf.Tensor]],
        frames_at: Callable[[np.ndarray], Any],
        *,
        eager: bool = False,
    ) -> None:
        """`frames_at` fetches the observations at rows of slots [count, frame_stack]."""
        self._frames_at = frames_at
        spec = network.task.observation
        size = network.frame_stack * sum(np.dtype((f.dtype, f.shape)).itemsize for f in spec.fields)
        self._batch = max(1, min(_MAX_BATCH, _MAX_BATCH_BYTES // size))

        def run(frames: Any, columns: Any) -> dict[str, tf.Tensor]:
            return function(spec.join_frames(frames, tf), *columns)

        self._run = compiled(run, eager=eager, xla=False)

    def __call__(self, slots: np.ndarray, *columns: np.ndarray) -> dict[str, np.ndarray]:
        results = []
        for start in range(0, len(slots), self._batch):
            rows = np.minimum(np.arange(start, start + self._batch), len(slots) - 1)
            inputs = tf.nest.map_structure(
                tf.convert_to_tensor, (self._frames_at(slots[rows]), [c[rows] for c in columns])
            )
            results.append(self._run(*inputs))
        return {name: np.concatenate([part[name] for part in results])[: len(slots)] for name in results[0]}
