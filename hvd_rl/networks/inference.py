"""Runs a network over many stored observations, in batches of one size so that it is traced once."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rl.networks.compiling import suits_xla, traced
from hvd_rl.networks.network import Network

_MAX_BATCH_BYTES = 4 << 20
_MAX_BATCH = 1024

Outputs = dict[str, tf.Tensor]  # each has a leading batch axis


class BatchedInference:
    """Computes `function(observation, *columns)` for any number of rows of a replay buffer."""

    def __init__(
        self,
        network: Network,
        function: Callable[..., Outputs],
        frames_at: Callable[[np.ndarray], Sequence[np.ndarray | tf.Tensor]],
        *,
        eager: bool = False,
        runs_often: bool = False,
        max_rows: int = _MAX_BATCH,
        multiple: int = 1,
    ) -> None:
        """`frames_at` fetches each field's frames by their slots, [rows, frame_stack].

        Only what `runs_often` repays compiling it with XLA. A batch has at most `max_rows` rows, unless it takes more
        to make it a `multiple` of that number.
        """
        self._network = network
        self._function = function
        self._frames_at = frames_at
        self._runs_often = runs_often
        fields = network.task.observation.fields
        frame_bytes = sum(np.dtype((field.dtype, field.shape)).itemsize for field in fields)
        max_rows = min(max_rows, _MAX_BATCH, _MAX_BATCH_BYTES // (network.frame_stack * frame_bytes))
        self._batch_size = multiple * max(1, max_rows // multiple)
        self._program: Callable[..., Outputs] | None = self._run_batch if eager else None

    def __call__(self, slots: np.ndarray, *columns: np.ndarray) -> dict[str, np.ndarray]:
        count = len(slots)
        batches = []
        for start in range(0, count, self._batch_size):
            rows = np.minimum(np.arange(start, start + self._batch_size), count - 1)  # the last row repeats
            arrays = [*self._frames_at(slots[rows]), *(column[rows] for column in columns)]
            inputs = [tf.convert_to_tensor(array) for array in arrays]
            if self._program is None:
                self._program = self._compile(inputs)
            batches.append(self._program(*inputs))
        return {name: np.concatenate([batch[name] for batch in batches])[:count] for name in batches[0]}

    def _compile(self, inputs: list[tf.Tensor]) -> Callable[..., Outputs]:
        xla = self._runs_often and suits_xla(self._network, inputs[0].device, self._run_batch, inputs)
        return traced(self._run_batch, inputs, xla=xla)

    def _run_batch(self, *inputs: tf.Tensor) -> Outputs:
        spec = self._network.task.observation
        frames, columns = inputs[: len(spec.fields)], inputs[len(spec.fields) :]
        return self._function(spec.join_frames(frames, tf), *columns)
