"""The temporal-difference loss that goes with each way of representing a value."""

from __future__ import annotations

from typing import NamedTuple

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.outputs import Values

_SLOPE = 1e-3  # keeps the inverse of the rescaling from growing faster than linearly


class Target(NamedTuple):
    """reward + discount * (the next values, averaged under `policy` [batch, actions])."""

    reward: tf.Tensor
    discount: tf.Tensor
    values: Values
    policy: tf.Tensor


def huber(error: tf.Tensor, delta: float | None) -> tf.Tensor:
    if delta is None:
        return 0.5 * tf.square(error)
    within = tf.clip_by_value(error, -delta, delta)
    return within * (error - 0.5 * within)


def rescaled(values: tf.Tensor, settings: QHeadSettings) -> tf.Tensor:
    """With `agent.value_rescaling`, sign(x) (sqrt(|x| + 1) - 1) + 0.001 x (Pohlen et al., 2018)."""
    if not settings.value_rescaling:
        return values
    return values / (tf.sqrt(tf.abs(values) + 1) + 1) + _SLOPE * values


def unscaled(atoms: tf.Tensor, settings: QHeadSettings) -> tf.Tensor:
    """The inverse of `rescaled`. The usual formula subtracts near equals, and loses three digits in float32."""
    if not settings.value_rescaling:
        return atoms
    linear = 1 + 2 * _SLOPE
    factor = 2 / (linear + tf.sqrt(linear**2 + 4 * _SLOPE * tf.abs(atoms)))
    return atoms * factor * (tf.abs(atoms) * factor + 2)


def _expected(atoms: tf.Tensor, policy: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(atoms * policy[:, :, None], axis=1)


def _target_atoms(target: Target, settings: QHeadSettings) -> tf.Tensor:
    following = _expected(unscaled(target.values.atoms, settings), target.policy)
    return tf.stop_gradient(rescaled(target.reward[:, None] + target.discount[:, None] * following, settings))


def scalar_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> tuple:
    """Each `*_td` returns losses and priorities, both [batch]."""
    error = (_target_atoms(target, settings) - of_action(values.atoms, action))[:, 0]
    return huber(error, settings.huber_delta), tf.abs(error)


def categorical_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> tuple:
    """Cross-entropy to the target distribution, projected onto the support (Bellemare et al., 2017)."""
    support = atom_support(settings)
    moved = rescaled(
        target.reward[:, None] + target.discount[:, None] * unscaled(support, settings), settings
    )
    moved = tf.clip_by_value(moved, settings.value_min, settings.value_max)
    spacing = (settings.value_max - settings.value_min) / (settings.atom_count - 1)
    shares = tf.nn.relu(1 - tf.abs(moved[:, :, None] - support) / spacing)  # [batch, from, to]
    mass = _expected(tf.nn.softmax(target.values.atoms), target.policy)
    projected = tf.stop_gradient(tf.reduce_sum(mass[:, :, None] * shares, axis=1))
    loss = -tf.reduce_sum(projected * tf.nn.log_softmax(of_action(values.atoms, action)), axis=-1)
    return loss, loss


def quantile_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> tuple:
    """Quantile regression, summed over quantiles and averaged over targets (Dabney et al., 2018)."""
    error = _target_atoms(target, settings)[:, None, :] - of_action(values.atoms, action)[:, :, None]
    tilt = tf.abs(values.fractions[:, :, None] - tf.cast(error < 0, tf.float32))
    delta = settings.huber_delta
    size = tf.abs(error) if delta is None else huber(error, delta) / delta
    loss = tf.reduce_sum(tf.reduce_mean(tilt * size, axis=2), axis=1)
    return loss, loss


TD_LOSSES = {
    "scalar": scalar_td,
    "ensemble": scalar_td,
    "categorical": categorical_td,
    "quantile": quantile_td,
    "implicit": quantile_td,
}


def atom_support(settings: QHeadSettings) -> tf.Tensor:
    return tf.linspace(float(settings.value_min), float(settings.value_max), settings.atom_count)


def continuing_weight(terminal: tf.Tensor, chance: tf.Tensor) -> tf.Tensor:
    """A step's weight, where targets hold the `chance` of going on in place of the logged ending.

    A terminal step has no next state, so its own stands in. It counts only as far as its like always end.
    """
    return 1 - terminal + terminal * (1 - chance) ** 2
