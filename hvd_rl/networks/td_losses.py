"""The temporal-difference loss that goes with each way of representing a value."""

from __future__ import annotations

import math
from typing import NamedTuple

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.outputs import Values

_SLOPE = 1e-3  # keeps the inverse of the rescaling from growing faster than linearly
_BIN_DEVIATION = 0.75  # of HL-Gauss' labels, in bins
# HL-Gauss has this many bins beyond each end of its range. Without them, the label of a return at the very end would
# lose a tail, and its mean would be too near the middle.
SPARE_BINS = 2


class Target(NamedTuple):
    """The TD target: reward + discount * (the next `values`, averaged under `policy` [batch, actions])."""

    reward: tf.Tensor
    discount: tf.Tensor
    values: Values
    policy: tf.Tensor


class TdLoss(NamedTuple):
    """Each field is [batch]."""

    losses: tf.Tensor
    priorities: tf.Tensor


def huber(error: tf.Tensor, delta: float | None) -> tf.Tensor:
    """Returns the Huber loss, or without a `delta` half the squared error."""
    if delta is None:
        return 0.5 * tf.square(error)
    clipped = tf.clip_by_value(error, -delta, delta)
    return clipped * (error - 0.5 * clipped)


def rescaled(values: tf.Tensor, settings: QHeadSettings) -> tf.Tensor:
    """Returns sign(x) (sqrt(|x| + 1) - 1) + 0.001 x under `agent.value_rescaling` (Pohlen et al., 2018), else x."""
    if not settings.value_rescaling:
        return values
    return values / (tf.sqrt(tf.abs(values) + 1) + 1) + _SLOPE * values


def unscaled(atoms: tf.Tensor, settings: QHeadSettings) -> tf.Tensor:
    """Inverts `rescaled`. The usual formula subtracts near equals, and loses three digits in float32."""
    if not settings.value_rescaling:
        return atoms
    linear = 1 + 2 * _SLOPE
    factor = 2 / (linear + tf.sqrt(linear**2 + 4 * _SLOPE * tf.abs(atoms)))
    return atoms * factor * (tf.abs(atoms) * factor + 2)


def _expected(atoms: tf.Tensor, policy: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(atoms * policy[:, :, None], axis=1)


def _target_atoms(target: Target, settings: QHeadSettings) -> tf.Tensor:
    next_atoms = _expected(unscaled(target.values.atoms, settings), target.policy)
    returns = target.reward[:, None] + target.discount[:, None] * next_atoms
    return tf.stop_gradient(rescaled(returns, settings))


def scalar_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> TdLoss:
    """Returns the Huber loss of the TD error, and its size as the priority."""
    error = (_target_atoms(target, settings) - of_action(values.atoms, action))[:, 0]
    return TdLoss(huber(error, settings.huber_delta), tf.abs(error))


def categorical_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> TdLoss:
    """Returns the cross-entropy to the target distribution, projected onto the support (Bellemare et al., 2017)."""
    support = values.support
    low: tf.Tensor = support[0] if settings.fits_range else settings.value_min
    high: tf.Tensor = support[-1] if settings.fits_range else settings.value_max
    target_support = tf.clip_by_value(_target_support(support, target, settings), low, high)
    spacing = (high - low) / (settings.atom_count - 1)
    shares = tf.nn.relu(1 - tf.abs(target_support[:, :, None] - support) / spacing)  # [batch, from, to]
    next_probabilities = _expected(tf.nn.softmax(target.values.atoms), target.policy)
    projected = tf.stop_gradient(tf.reduce_sum(next_probabilities[:, :, None] * shares, axis=1))
    losses = -tf.reduce_sum(projected * tf.nn.log_softmax(of_action(values.atoms, action)), axis=-1)
    return TdLoss(losses, losses)


def _target_support(support: tf.Tensor, target: Target, settings: QHeadSettings) -> tf.Tensor:
    """Returns where the reward and the discount move each atom, [batch, atoms]."""
    return rescaled(target.reward[:, None] + target.discount[:, None] * unscaled(support, settings), settings)


def hl_gauss_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> TdLoss:
    """Returns the cross-entropy to a Gaussian around the scalar target, cut into bins (Farebrother et al., 2024).

    The priority is the size of the TD error.
    """
    centres = values.support
    width = (centres[-1] - centres[0]) / (settings.atom_count - 1)
    returns = tf.clip_by_value(
        _scalar_target(target, settings), centres[SPARE_BINS], centres[-1 - SPARE_BINS]
    )
    edges = tf.concat([centres - width / 2, centres[-1:] + width / 2], 0)
    cumulative = tf.math.erf((edges - returns[:, None]) / (math.sqrt(2) * _BIN_DEVIATION * width))
    label = (cumulative[:, 1:] - cumulative[:, :-1]) / (cumulative[:, -1:] - cumulative[:, :1])
    losses = -tf.reduce_sum(label * tf.nn.log_softmax(of_action(values.atoms, action)), axis=-1)
    return TdLoss(losses, tf.abs(returns - rescaled(of_action(values.q, action), settings)))


def _scalar_target(target: Target, settings: QHeadSettings) -> tf.Tensor:
    next_q = tf.reduce_sum(target.values.q * target.policy, axis=1)
    return tf.stop_gradient(rescaled(target.reward + target.discount * next_q, settings))


def shares_outside_range(support: tf.Tensor, target: Target, settings: QHeadSettings) -> dict[str, tf.Tensor]:
    """Returns the shares of each target distribution that a head with bins clips, at either end."""
    if settings.head == "hl_gauss":
        moved = _scalar_target(target, settings)[:, None]
        probabilities = tf.ones_like(moved)
        support = support[SPARE_BINS:-SPARE_BINS]
    else:
        moved = _target_support(support, target, settings)
        probabilities = _expected(tf.nn.softmax(target.values.atoms), target.policy)
    rounding = 1e-5 * (support[-1] - support[0])
    return {
        "below_range": tf.reduce_sum(tf.where(moved < support[0] - rounding, probabilities, 0.0), axis=1),
        "above_range": tf.reduce_sum(tf.where(moved > support[-1] + rounding, probabilities, 0.0), axis=1),
    }


def quantile_errors(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> tf.Tensor:
    """Returns each target minus each quantile, [batch, quantiles, targets]."""
    return _target_atoms(target, settings)[:, None, :] - of_action(values.atoms, action)[:, :, None]


def quantile_td(values: Values, action: tf.Tensor, target: Target, settings: QHeadSettings) -> TdLoss:
    """Returns the quantile regression loss, summed over quantiles and averaged over targets (Dabney et al., 2018)."""
    error = quantile_errors(values, action, target, settings)
    asymmetry = tf.abs(values.fractions[:, :, None] - tf.cast(error < 0, tf.float32))
    delta = settings.huber_delta
    distance = tf.abs(error) if delta is None else huber(error, delta) / delta
    losses = tf.reduce_sum(tf.reduce_mean(asymmetry * distance, axis=2), axis=1)
    return TdLoss(losses, losses)


# By `agent.head`.
TD_LOSSES = {
    "scalar": scalar_td,
    "ensemble": scalar_td,
    "categorical": categorical_td,
    "hl_gauss": hl_gauss_td,
    "quantile": quantile_td,
    "implicit": quantile_td,
}


def continuing_weight(terminal: tf.Tensor, chance: tf.Tensor) -> tf.Tensor:
    """Returns a step's weight in a loss whose targets use the `chance` of continuing, and not the logged ending.

    A terminal step has no next state, so its own state stands in. That is harmless only where the chance is near 0,
    so the step counts for less as the chance grows.
    """
    return 1 - terminal + terminal * (1 - chance) ** 2
