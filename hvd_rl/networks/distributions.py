"""A policy's distribution over Discrete, MultiDiscrete, Box or mixed actions."""

from __future__ import annotations

import math

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.masking import legal_only, of_action, pick
from hvd_rl.specs.spaces import ActionSpec


class Categorical:
    """A distribution with one independent choice for each element of the action."""

    def __init__(self, logits: tf.Tensor, mask: tf.Tensor, spec: ActionSpec) -> None:
        """`logits` and `mask` are [batch, choices], with the choices of all elements side by side."""
        counts = list(spec.choice_counts)
        self._is_discrete = spec.discrete
        by_element = zip(tf.split(logits, counts, axis=-1), tf.split(mask, counts, axis=-1), strict=True)
        self._log_probs = [tf.nn.log_softmax(legal_only(scores, legal)) for scores, legal in by_element]

    def mode(self) -> tf.Tensor:
        return self._join([tf.argmax(log_p, axis=-1, output_type=tf.int32) for log_p in self._log_probs])

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """Returns the action that the uniform `draws` [batch, elements] stand for."""
        return self._join(
            [pick(tf.exp(log_p), draws[:, element]) for element, log_p in enumerate(self._log_probs)]
        )

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        choices = [action] if self._is_discrete else tf.unstack(action, len(self._log_probs), axis=-1)
        by_element = zip(self._log_probs, choices, strict=True)
        return tf.add_n([of_action(log_p, choice) for log_p, choice in by_element])

    def entropy(self) -> tf.Tensor:
        # The floor keeps an illegal action's huge logarithm out of the gradient.
        sums = [tf.reduce_sum(tf.exp(log_p) * tf.maximum(log_p, -1e4), axis=-1) for log_p in self._log_probs]
        return -tf.add_n(sums)

    def _join(self, elements: list[tf.Tensor]) -> tf.Tensor:
        return elements[0] if self._is_discrete else tf.stack(elements, axis=-1)


class Gaussian:
    """An unbounded diagonal Gaussian.

    The env gets the action clipped to its space, and the replay buffer keeps it as it was drawn.
    """

    def __init__(self, parameters: tf.Tensor) -> None:
        """`parameters` [batch, 2 * elements] are the means, and then the log deviations."""
        self._mean, self._log_deviation = tf.split(parameters, 2, axis=-1)

    def mode(self) -> tf.Tensor:
        return self._mean

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """Returns the action that the uniform `draws` [batch, elements] stand for."""
        return self._mean + tf.exp(self._log_deviation) * as_normal(draws)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        distance = (action - self._mean) * tf.exp(-self._log_deviation)
        by_element = -0.5 * tf.square(distance) - self._log_deviation - 0.5 * math.log(2 * math.pi)
        return tf.reduce_sum(by_element, axis=-1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_deviation + 0.5 * math.log(2 * math.pi * math.e), axis=-1)


class Mixed:
    """Independent choices, followed by a Gaussian's elements. An action is all floats."""

    def __init__(self, parameters: tf.Tensor, mask: tf.Tensor, spec: ActionSpec) -> None:
        """`parameters` are the logits, and then those of the Gaussian."""
        self.choices = Categorical(parameters[:, : spec.count], mask, spec)
        self.quantities = Gaussian(parameters[:, spec.count :])
        self._choice_elements = len(spec.counts)

    def mode(self) -> tf.Tensor:
        return _joined(self.choices.mode(), self.quantities.mode())

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        return _joined(self.choices.sample(draws), self.quantities.sample(draws[:, self._choice_elements :]))

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        choices, quantities = self.split(action)
        return self.choices.log_prob(choices) + self.quantities.log_prob(quantities)

    def entropy(self) -> tf.Tensor:
        return self.choices.entropy() + self.quantities.entropy()

    def split(self, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns an action's choices as indices, and its quantities."""
        return tf.cast(action[:, : self._choice_elements], tf.int32), action[:, self._choice_elements :]


def _joined(choices: tf.Tensor, quantities: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(choices, tf.float32), quantities], axis=-1)


def as_normal(draws: tf.Tensor) -> tf.Tensor:
    """Returns standard normal draws, given uniform ones."""
    return tf.math.ndtri(tf.clip_by_value(draws, 1e-7, 1 - 1e-7))


def distribution(policy: tf.Tensor, mask: tf.Tensor, spec: ActionSpec) -> Categorical | Gaussian | Mixed:
    """Returns the distribution that a policy head's output stands for."""
    if spec.mixed:
        return Mixed(policy, mask, spec)
    return Gaussian(policy) if spec.low else Categorical(policy, mask, spec)


def random_action(mask: tf.Tensor, draws: tf.Tensor, spec: ActionSpec) -> tf.Tensor:
    """Returns an action that is uniform over the legal ones, or between a Box's `finite_bounds`."""
    if spec.continuous:
        return _uniform_quantities(draws, spec)
    choices = Categorical(tf.zeros_like(mask, tf.float32), mask, spec).sample(draws)
    if not spec.box:
        return choices
    return _joined(choices, _uniform_quantities(draws[:, len(spec.counts) :], spec.box))


def _uniform_quantities(draws: tf.Tensor, box: ActionSpec) -> tf.Tensor:
    low, high = box.finite_bounds
    return tf.constant(low, tf.float32) + tf.constant(high - low, tf.float32) * draws
