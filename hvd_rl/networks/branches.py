"""Q-values of an action with several discrete elements. The head has a *branch* for each (Tavakoli et al., 2018).

An action's value is the branches' common level plus each element's advantage over the mean of its branch. So the best
action is each branch's best choice, and all work grows with the sum of the branches' sizes. Adding the advantages up
follows Seyde et al. (2023). If each branch learned the whole return, it would blame its own choice for the others'.
"""

from __future__ import annotations

from typing import NamedTuple

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.masking import best_action, legal_only, of_action
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.td_losses import Target, rescaled, unscaled
from hvd_rl.specs.spaces import ActionSpec


class Folded(NamedTuple):
    """The arguments of a loss for Discrete actions, with a row for each branch of each sample."""

    values: Values
    action: tf.Tensor
    mask: tf.Tensor
    target: Target


class Branches:
    """Works on a head's outputs, in which the branches lie side by side.

    Shapes: `q`, `mask` and `policy` are [batch, choices], and `action` is [batch, branches]. A `policy` has
    probabilities that sum to 1 within each branch.
    """

    def __init__(self, spec: ActionSpec) -> None:
        self._counts = spec.counts
        self.count = len(spec.counts)
        self._widest = max(spec.counts)

    def fold(self, values: tf.Tensor) -> tf.Tensor:
        """Returns [batch, choices, ...] as [batch * branches, widest, ...]. Narrower branches are padded with zeros."""
        further_axes = values.shape[2:]
        if min(self._counts) < self._widest:
            padded = [
                tf.pad(branch, [(0, 0), (0, self._widest - count), *[(0, 0)] * len(further_axes)])
                for branch, count in zip(tf.split(values, self._counts, axis=1), self._counts, strict=True)
            ]
            values = tf.concat(padded, axis=1)
        return tf.reshape(values, [-1, self._widest, *further_axes])

    def unfold(self, values: tf.Tensor) -> tf.Tensor:
        """Undoes `fold`, for [batch * branches, widest]."""
        values = tf.reshape(values, [-1, self.count * self._widest])
        if min(self._counts) == self._widest:
            return values
        branches = zip(tf.split(values, self.count, axis=1), self._counts, strict=True)
        return tf.concat([branch[:, :count] for branch, count in branches], axis=1)

    def fold_mask(self, mask: tf.Tensor) -> tf.Tensor:
        """Folds a mask. Where a branch has no legal choice, as after an episode's end, all but its padding are."""
        legal = self.fold(tf.cast(mask, tf.float32))
        is_real = self.fold(tf.ones_like(mask, tf.float32))
        return tf.where(tf.reduce_sum(legal, axis=1, keepdims=True) > 0, legal, is_real) > 0

    def by_sample(self, values: tf.Tensor) -> tf.Tensor:
        """Returns [batch * branches] as [batch, branches]."""
        return tf.reshape(values, [-1, self.count])

    def best_action(self, q: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        return self.by_sample(best_action(self.fold(q), self.fold_mask(mask)))

    def one_hot(self, action: tf.Tensor) -> tf.Tensor:
        """Returns the `policy` that always takes this action."""
        return self.unfold(tf.one_hot(tf.reshape(action, [-1]), self._widest))

    def softmax(self, scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        return self.unfold(tf.nn.softmax(legal_only(self.fold(scores), self.fold_mask(mask))))

    def _sums(self, values: tf.Tensor) -> tf.Tensor:
        return self.by_sample(tf.reduce_sum(self.fold(values), axis=1))

    def _levels(self, q: tf.Tensor) -> tf.Tensor:
        return self._sums(q) / tf.constant(self._counts, tf.float32)

    def _advantages(self, q: tf.Tensor, policy: tf.Tensor) -> tf.Tensor:
        return self._sums(q * policy) - self._levels(q)

    def value(self, q: tf.Tensor, policy: tf.Tensor) -> tf.Tensor:
        """Returns the expected value of the whole action, [batch]."""
        return tf.reduce_mean(self._levels(q), axis=1) + tf.reduce_sum(self._advantages(q, policy), axis=1)

    def beside(self, q: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns, for each choice, the value of the action that differs from `action` in that element alone."""
        policy = self.one_hot(action)
        shifts = self.value(q, policy)[:, None] - self._sums(q * policy)
        return self.unfold(self.fold(q) + tf.reshape(shifts, [-1, 1]))

    def folded_loss_inputs(
        self, values: Values, action: tf.Tensor, mask: tf.Tensor, target: Target, settings: QHeadSettings
    ) -> Folded:
        """Gives each branch the TD target less the other branches' advantages, so that any head's loss applies."""
        advantages = tf.stop_gradient(self._advantages(values.q, self.one_hot(action)))
        of_others = tf.reduce_sum(advantages, axis=1, keepdims=True) - advantages

        # The next values become those of a single action. They average the branches, and the reward has the rest.
        next_values = _averaged(target.values, target.policy / self.count, settings)
        rest = self.value(target.values.q, target.policy) - next_values.q[:, 0]
        reward = (target.reward + target.discount * rest)[:, None] - of_others

        def repeated(rows: tf.Tensor) -> tf.Tensor:
            return tf.repeat(rows, self.count, axis=0)

        next_q = repeated(next_values.q)
        next_values = Values(next_q, repeated(next_values.atoms))
        fractions = values.fractions
        if fractions is not None and fractions.shape[0] != 1:
            fractions = repeated(fractions)
        return Folded(
            Values(self.fold(values.q), self.fold(values.atoms), fractions, support=values.support),
            tf.reshape(action, [-1]),
            self.fold_mask(mask),
            Target(tf.reshape(reward, [-1]), repeated(target.discount), next_values, tf.ones_like(next_q)),
        )


def action_value(q: tf.Tensor, action: tf.Tensor, spec: ActionSpec) -> tf.Tensor:
    """Returns the value of each sample's action, whether that is Discrete or has several elements."""
    if not spec.counts:
        return of_action(q, action)
    branches = Branches(spec)
    return branches.value(q, branches.one_hot(action))


def _averaged(values: Values, weights: tf.Tensor, settings: QHeadSettings) -> Values:
    """Returns the mean of the choices' values under these weights, as the values of a single action."""

    def mean(atoms: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(atoms * weights[:, :, None], axis=1, keepdims=True)

    if settings.has_bins:
        atoms = tf.math.log(mean(tf.nn.softmax(values.atoms)) + 1e-30)
    else:
        atoms = rescaled(mean(unscaled(values.atoms, settings)), settings)
    return Values(tf.reduce_sum(values.q * weights, axis=1, keepdims=True), atoms)
