"""The randomness of networks and losses: stateless, and the same however a batch is split among ranks."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.batch_parts import Samples, rows_of_samples


@dataclass(frozen=True)
class Key:
    """A source of random numbers. Using a key twice gives the same numbers, and `fold` gives an independent one."""

    _seed: tf.Tensor  # int64 [2]: the run's seed for this purpose, and the update
    _samples: Samples | None = None  # this rank's places in the job's batch; None while acting
    _batch_size: int = 0
    _path: str = ""  # the names that have been folded in
    _env_steps: tf.Tensor = None  # int64 [envs]: while acting, the step that each env is at

    @property
    def learning(self) -> bool:
        return self._samples is not None

    def fold(self, name: str) -> Key:
        return replace(self, _path=f"{self._path}/{name}")

    def unfolded(self) -> Key:
        """Returns the key of the whole update, for a draw that several networks have to share."""
        return replace(self, _path="")

    def for_whole_batch(self) -> Key:
        """Returns the key whose draws per sample have a row for every sample of the job's batch."""
        return replace(self, _samples=range(self._batch_size))

    def uniform(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns draws from [0, 1) that are equal on all ranks."""
        return tf.random.stateless_uniform(shape, self.seed())

    def normal(self, shape: Sequence[int]) -> tf.Tensor:
        """Returns standard normal draws that are equal on all ranks."""
        return tf.random.stateless_normal(shape, self.seed())

    def uniform_per_sample(self, count: int) -> tf.Tensor:
        """Returns [batch, count]: this rank's rows of one uniform draw for the job's whole batch."""
        assert self._samples is not None
        return rows_of_samples(self.uniform([self._batch_size, count]), self._samples)

    def normal_per_sample(self, count: int) -> tf.Tensor:
        """Returns [batch, count]: this rank's rows of one normal draw for the job's whole batch."""
        assert self._samples is not None
        return rows_of_samples(self.normal([self._batch_size, count]), self._samples)

    def noise(self, count: int) -> tf.Tensor:
        """Returns standard normal draws for a noisy layer.

        While learning they are [count], one draw for the batch. While acting they are [envs, count], and each env's
        follow from its step.
        """
        if self._env_steps is None:
            return self.normal([count])
        env_bits = _mix(tf.cast(self.seed()[0], tf.uint64)) ^ tf.cast(self._env_steps, tf.uint64)
        bits = _mix(_mix(env_bits)[:, None] ^ np.arange(count, dtype=np.uint64))
        return tf.math.ndtri(_as_uniform(bits))

    def seed(self) -> tf.Tensor:
        """Returns a seed for TensorFlow's stateless generators."""
        return self._seed + tf.constant([zlib.crc32(self._path.encode()), 0], tf.int64)


class PortableKey(Key):
    """A key whose uniform draws have the same bits on every device, compiled or not, as weights of ranks must.

    TensorFlow's generators choose their algorithm by the device.
    """

    def uniform(self, shape: Sequence[int]) -> tf.Tensor:
        stream, update = tf.unstack(tf.cast(self.seed(), tf.uint64))
        # Rows and columns are hashed in turn, since a number for each element would be a huge constant of the graph.
        rows = np.arange(math.prod(shape[:-1]), dtype=np.uint64)
        columns = np.arange(math.prod(shape[-1:]), dtype=np.uint64)
        row_bits = _mix(_mix(_mix(stream) ^ update) ^ rows)
        return tf.reshape(_as_uniform(_mix(row_bits[:, None] ^ columns)), shape)

    def normal(self, shape: Sequence[int]) -> tf.Tensor:
        return tf.math.ndtri(self.uniform(shape))


def one_hot_per_sample(key: Key, count: int) -> tf.Tensor:
    """Returns [batch, count]: for each sample, one of so many equally likely choices."""
    draws = key.uniform_per_sample(1)[:, 0]
    return tf.one_hot(tf.minimum(tf.cast(draws * count, tf.int32), count - 1), count)


def _as_uniform(bits: tf.Tensor) -> tf.Tensor:
    """Returns numbers strictly between 0 and 1, from the top 23 of 64 bits."""
    return (tf.cast(_shifted(bits, 41), tf.float32) + 0.5) * 2.0**-23


def _mix(state: tf.Tensor) -> tf.Tensor:
    """Hashes with SplitMix64. TensorFlow's generators take one seed a call, and each env needs its own."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ _shifted(state, 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ _shifted(state, 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ _shifted(state, 31)


def _shifted(bits: tf.Tensor, places: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, np.uint64(places))
