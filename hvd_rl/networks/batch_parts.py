"""Converts between a replica's samples and the job's whole batch, along the first axis."""

from __future__ import annotations

from dataclasses import dataclass

from hvd_rl.cluster.tensorflow_import import tf


@dataclass(frozen=True)
class EqualPart:
    """The samples of one of several replicas that all run one program, in which its number is a tensor."""

    index: tf.Tensor
    size: int

    def __len__(self) -> int:
        return self.size


Samples = range | EqualPart  # a replica's places in the job's batch


def rows_of_samples(whole: tf.Tensor, samples: Samples, rows_per_sample: int = 1) -> tf.Tensor:
    """Returns the rows of a whole batch that belong to these samples."""
    if isinstance(samples, range):
        return whole[samples.start * rows_per_sample : samples.stop * rows_per_sample]
    first_row = samples.index * samples.size * rows_per_sample
    return tf.gather(whole, first_row + tf.range(samples.size * rows_per_sample))


def among_zeros(part: tf.Tensor, samples: Samples, batch_size: int) -> tf.Tensor:
    """Returns a whole batch that has `part` in its places, and zeros elsewhere."""
    if isinstance(samples, range):
        other_axes = [[0, 0]] * (part.shape.rank - 1)
        return tf.pad(part, [[samples.start, batch_size - samples.stop], *other_axes])
    at_start = among_zeros(part, range(samples.size), batch_size)
    return tf.roll(at_start, samples.index * samples.size, 0)


def among_filler(part: tf.Tensor, samples: Samples, batch_size: int) -> tf.Tensor:
    """Returns a whole batch that has `part` in its places, and copies of its samples elsewhere.

    Zeros would not do as filler, since a layer may have no finite gradient at zero.
    """
    other_axes = [1] * (part.shape.rank - 1)
    if not isinstance(samples, range):
        return tf.tile(part, [batch_size // samples.size, *other_axes])
    rows_per_sample = part.shape[0] // len(samples)

    def filler(count: int) -> tf.Tensor:
        return tf.tile(tf.stop_gradient(part[:rows_per_sample]), [count, *other_axes])

    return tf.concat([filler(samples.start), part, filler(batch_size - samples.stop)], 0)
