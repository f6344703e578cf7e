"""Divides the optimizer's work on large weights among a host's ranks, as ZeRO does (Rajbhandari et al., 2020).

Each rank gets some rows of a large weight's summed gradient, steps those rows, and keeps the optimizer's moments
for them alone. The ranks then exchange the new rows in shared memory. A checkpoint holds whole arrays.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.cluster.direct import DirectExchange
from hvd_rl.learner.allreduce import DirectSum
from hvd_rl.learner.optimizers import Optimizer, is_elementwise, moments_of, name_variables
from hvd_rl.networks.weights import SavedVariable

_LARGE_FLOATS = 1 << 18  # below this, exchanging the rows costs as much as it saves


def can_shard(exchange: DirectExchange) -> bool:
    """Returns whether all hosts have the same number of ranks, and more than one.

    Hosts that cut a weight differently would run different programs, which might round differently.
    """
    host_sizes = {len(ranks) for ranks in exchange.hosts}
    return len(host_sizes) == 1 and host_sizes != {1}


class ShardedSum(DirectSum):
    """The direct sum, but of a sharded weight's gradient a rank gets only its rows."""

    def make_optimizer(
        self, rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]
    ) -> Optimizer:
        return _ShardedOptimizer(rule, weights, self.exchange)

    def _places_alone(self, optimizer: Optimizer, largest_first: bool) -> list[int]:
        return optimizer.sharded_places if isinstance(optimizer, _ShardedOptimizer) else []

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        *large, flat = buckets
        with tf.control_dependencies(buckets):
            return [*map(self.exchange.sum_rows, large), self.exchange.sum(flat)]


class _ShardedOptimizer(Optimizer):
    """Its Keras optimizer is built for a copy of this rank's rows, in place of each large weight."""

    def __init__(
        self, rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable], exchange: DirectExchange
    ) -> None:
        self.rule = rule
        self.weights = list(weights)
        self._exchange = exchange
        self.sharded_places = [
            place
            for place, weight in enumerate(weights)
            if is_elementwise(rule) and _is_worth_sharding(weight, len(exchange.host))
        ]
        self._stepped = list(weights)  # what the rule steps
        for place in self.sharded_places:
            rows = exchange.rows_of(weights[place].numpy())
            self._stepped[place] = keras.Variable(rows, name=f"rows_of_weight_{place}")
        rule.build(self._stepped)

    def squared_norms(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        squares = super().squared_norms(gradients)
        for place in self.sharded_places:
            by_rank = self._exchange.join_rows(squares[place][None], len(self._exchange.host))
            squares[place] = tf.reduce_sum(by_rank)
        return squares

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        # The whole weight is the one that counts: a checkpoint or another objective may have changed it.
        for place in self.sharded_places:
            self._stepped[place].assign(self._exchange.rows_of(self.weights[place].value))
        self.rule.apply(gradients, self._stepped)
        for place in self.sharded_places:
            whole = self.weights[place]
            rows = self._stepped[place].value.read_value()
            whole.assign(self._exchange.join_rows(rows, whole.shape[0]))

    def saved_variables(self, weight_names: Mapping[int, str]) -> dict[str, SavedVariable]:
        names = [weight_names[id(weight)] for weight in self.weights]
        variables = name_variables(self.rule, self._stepped, names)
        saved: dict[str, SavedVariable] = dict(variables)
        for place in self.sharded_places:
            moments = [name for name in variables if name.rpartition("/")[0] == names[place]]
            assert moments, "Keras names an optimizer's moments after their weight"
            for name in moments:
                saved[name] = _WholeMoment(variables[name], self.weights[place].shape, self._exchange)
        return saved

    def moments(self) -> Iterator[tuple[keras.Variable, keras.Variable]]:
        return moments_of(self.rule, self.weights, self._stepped)


class _WholeMoment:
    """Shows a checkpoint the whole of a moment, of which this rank has some rows. Reading it is a collective."""

    def __init__(self, rows: keras.Variable, shape: Sequence[int], exchange: DirectExchange) -> None:
        self._rows = rows
        self.shape = tuple(shape)
        self._exchange = exchange

    def numpy(self) -> np.ndarray:
        joined = self._exchange.join_bytes(self._rows.numpy().tobytes())
        return np.frombuffer(joined, np.float32).reshape(self.shape)

    def assign(self, whole: np.ndarray) -> None:
        self._rows.assign(self._exchange.rows_of(whole))


def _is_worth_sharding(weight: keras.Variable, ranks: int) -> bool:
    is_plain = weight.dtype == "float32" and weight.constraint is None and not weight.overwrite_with_gradient
    return is_plain and math.prod(weight.shape) >= _LARGE_FLOATS and weight.shape[0] >= ranks
