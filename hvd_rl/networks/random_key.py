"""The randomness of networks and losses: stateless, and the same however a batch is split among ranks."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf


@dataclass(frozen=True)
class Key:
    """Using a key twice gives the same numbers; `fold` gives an independent one."""

    _seed: tf.Tensor  # int64 [2]: the run's seed for this purpose, and the update or env step
    _samples: range | None = None  # this rank's places in the job's batch; None while acting
    _batch_size: int = 0
    _path: str = ""

    @property
    def learning(self) -> bool:
        return self._samples is not None

    def fold(self, name: str) -> "Key":
        return replace(self, _path=f"{self._path}/{name}")

    def unfolded(self) -> "Key":
        """The key of the whole update, for a draw that several networks have to share."""
        return replace(self, _path="")

    def uniform(self, shape: Sequence[int]) -> tf.Tensor:
        """In [0, 1), and equal on all ranks."""
        return tf.random.stateless_uniform(shape, self._folded())

    def normal(self, shape: Sequence[int]) -> tf.Tensor:
        """Equal on all ranks."""
        return tf.random.stateless_normal(shape, self._folded())

    def uniform_per_sample(self, count: int) -> tf.Tensor:
        """[batch, count]: this rank's rows of one draw for the job's whole batch."""
        assert self._samples is not None
        return self.uniform([self._batch_size, count])[self._samples.start : self._samples.stop]

    def _folded(self) -> tf.Tensor:
        return self._seed + tf.constant([zlib.crc32(self._path.encode()), 0], tf.int64)
