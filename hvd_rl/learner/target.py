"""The target network, and how it follows the online one."""

import keras
import tensorflow as tf

from hvd_rl.config.agent_settings import TargetSettings
from hvd_rl.networks.network import Network


class TargetNetwork:
    """A copy of the online network that lags behind it.

    For an agent that has none, `network` is the online network itself, and an update does nothing.
    """

    def __init__(self, online: Network) -> None:
        self._online = online
        self.exists = online.agent.has_target
        self.network = online.twin() if self.exists else online
        settings = online.settings_of(TargetSettings)
        self.period = settings.target_period_updates if self.exists else 1
        self.step = settings.target_step if self.exists else 1.0
        self.updates = tf.Variable(0, dtype=tf.int64)

    def variables(self) -> list[keras.Variable | tf.Variable]:
        """Returns the variables that an update changes."""
        if not self.exists:
            return []
        return [*self.network.trainable_weights, *_moving_averages(self.network), self.updates]

    def update(self, times: int | tf.Tensor = 1) -> None:
        """Moves the weights `step` of the way to the online ones. Several such moves are one longer move."""
        if not self.exists:
            return
        if isinstance(times, int) and times == 1:
            step = self.step
        else:
            step = tf.cast(1 - (1 - self.step) ** tf.cast(times, tf.float64), tf.float32)
        for target, online in zip(
            self.network.trainable_weights, self._online.trainable_weights, strict=True
        ):
            if self.step == 1:
                target.value.assign(online.value)
            else:
                target.value.assign(target.value + step * (online.value - target.value))
        for target, online in zip(
            _moving_averages(self.network), _moving_averages(self._online), strict=True
        ):
            target.value.assign(online.value)
        self.updates.assign_add(times)


def _moving_averages(network: Network) -> list[keras.Variable]:
    return [weight for weight in network.moving_weights if not weight.trainable]
