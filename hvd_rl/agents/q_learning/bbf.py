"""Bigger, Better, Faster (Schwarzer et al., 2023) learns from few steps, by many updates of a large network.

It is C51 with augmented images, a loss that predicts its own future features (SPR), and regular resets of the weights.
After each reset, its returns grow shorter and its discount rises.

This file uses only what docs/plugins.md lists, so a copy of it is a start for an agent of your own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from hvd_rl.agents import DQN, Key, Loss, Networks, Values, tf

_FIRST_N_STEP = 10
_FIRST_HORIZON_SHARE = 0.1  # of 1 / (1 - gamma): the paper goes from 0.97 to 0.997
_ANNEALING_SHARE = 0.25  # of a reset's period
_KEPT_SHARE = 0.5  # of the weights of the torso and the transition model, at a reset
_RENEWED_HEADS = ("projection", "predictor", "q")
_DEFAULT_WIDTH = 256
_SMALLEST_AUGMENTED_SIDE = 36
_PIXELS_PER_SHIFT = 21  # so an image of 84 pixels moves by up to 4
_BRIGHTNESS_DEVIATION = 0.05


class BBF(DQN):
    name = "bbf"

    class Settings(DQN.Settings):
        image_network: ClassVar[str] = "bbf"

        reset_period_updates: int = Field(40_000, ge=1)
        """Updates between resets of the weights. There is none when less than a period of the run is left."""
        prediction_steps: int = Field(5, ge=1, le=50)
        """How far ahead the network predicts its own features."""
        prediction_weight: float = Field(5.0, ge=0)
        """Weight of that prediction's loss."""

    settings: Settings
    defaults: ClassVar[Mapping[str, Any]] = {
        **DQN.defaults,
        "agent.network": "auto",
        "agent.head": "categorical",
        "agent.double": True,
        "agent.dueling": True,
        "agent.noisy": False,
        "agent.n_step": 3,
        "agent.target_period_updates": 1,
        "agent.target_step": 0.005,
        "replay.prioritized": True,
        "replay.priority_exponent": 0.5,
        "replay.initial_beta": 0.5,
        "replay.final_beta": 0.5,
    }
    acts_with_target = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.future_steps = settings.prediction_steps

    # The network

    def grid_heads(self, grid: tuple[int, int, int], widths: list[int], action: Any) -> dict[str, Any]:
        import keras

        height, width, channels = grid
        projected = widths[-1] if len(widths) > 1 else _DEFAULT_WIDTH
        kernel = (min(height, 3), min(width, 3))
        convolutions = [
            keras.layers.Conv2D(channels, kernel, padding="same", activation="relu") for _ in range(2)
        ]
        return {
            "projection": keras.layers.Dense(projected),
            **self.heads([projected], action),
            "predictor": keras.Sequential([keras.Input((projected,)), keras.layers.Dense(projected)]),
            "transition": keras.Sequential(
                [keras.Input((height, width, channels + action.count)), *convolutions]
            ),
        }

    def q_values(self, network: Any, features: tf.Tensor, key: Key | None) -> Values:
        projected = network.heads["projection"](_between_0_and_1(features))
        return network.heads["q"](tf.nn.relu(projected), key)

    # The loss

    def loss(self, networks: Networks, batch: Any, key: Key) -> Loss:
        values = networks.online(augmented(batch.observation, key.fold("present")), key.fold("online"))
        next_observation = augmented(batch.next_observation, key.fold("next"))
        losses, priorities, metrics = self.loss_of(
            values, networks, batch._replace(next_observation=next_observation), key
        )
        prediction_loss = self.prediction_loss(networks, values.features, batch, key)
        losses += self.settings.prediction_weight * prediction_loss
        return Loss(losses, priorities, metrics | {"prediction_loss": prediction_loss})

    def prediction_loss(self, networks: Networks, features: tf.Tensor, batch: Any, key: Key) -> tf.Tensor:
        """Returns how far the predicted features are from the target network's real ones, averaged over the steps."""
        heads = networks.online.heads
        size, steps = batch.future_valid.shape
        grid = heads["transition"].output_shape[1:]
        counts = networks.online.task.action.choice_counts
        elements = tf.unstack(tf.reshape(batch.future_action, [size, steps, len(counts)]), axis=-1)
        actions = tf.concat(list(map(tf.one_hot, elements, counts)), axis=-1)
        latent = tf.reshape(_between_0_and_1(features), [size, *grid])
        latents = []
        for step in range(steps):
            action_planes = tf.tile(actions[:, step, None, None, :], [1, *grid[:2], 1])
            latent = _between_0_and_1(heads["transition"](tf.concat([latent, action_planes], -1)))
            latents.append(latent)
        predicted = heads["predictor"](
            heads["projection"](tf.reshape(tf.stack(latents, 1), [size * steps, -1]))
        )

        future = tf.nest.map_structure(
            lambda leaf: tf.reshape(leaf, [size * steps, *leaf.shape[2:]]), batch.future_observation
        )
        real_features = networks.target.features(augmented(future, key.fold("future"), steps))
        real = tf.stop_gradient(networks.target.heads["projection"](_between_0_and_1(real_features)))
        difference = tf.math.l2_normalize(predicted, -1) - tf.math.l2_normalize(real, -1)
        distances = tf.reshape(tf.reduce_sum(tf.square(difference), -1), [size, steps])
        return tf.reduce_mean(tf.where(batch.future_valid, distances, 0.0), 1)

    # Resets, and the schedules that they restart

    def _last_reset(self, total_updates: int) -> int:
        """Returns the count of updates at the run's last reset, or 0 if it has none."""
        period = self.settings.reset_period_updates
        return max(total_updates // period - 1, 0) * period

    def return_schedule(self, update: int, total_updates: int) -> tuple[float, int]:
        settings = self.settings
        period = settings.reset_period_updates
        since_reset = max(update % period, update - self._last_reset(total_updates))
        remaining = max(1 - since_reset / (_ANNEALING_SHARE * period), 0)
        gamma = max(1 - (1 - settings.gamma) / _FIRST_HORIZON_SHARE**remaining, 0)
        n_step = settings.n_step * max(_FIRST_N_STEP / settings.n_step, 1) ** remaining
        return gamma, round(n_step)

    def after_update(self, networks: Networks, key: Key) -> None:
        updates = networks.updates
        is_due = (updates % self.settings.reset_period_updates == 0) & (
            updates <= self._last_reset(networks.total_updates)
        )
        tf.cond(is_due, lambda: self._reset(networks, key), lambda: None)

    def _reset(self, networks: Networks, key: Key) -> None:
        """Draws the last layers anew, and moves the others halfway to new weights. Each network gets its own."""
        for name, network in [("online", networks.online), ("target", networks.target)]:
            renewed = {id(weight) for weight in _renewed_weights(network)}
            for place, weight in enumerate(network.trainable_weights):
                if weight.name in ("kernel", "bias"):
                    kept_share = 0.0 if id(weight) in renewed else _KEPT_SHARE
                    fresh = _fresh_values(weight.shape, key.fold(f"{name}/{place}"))
                    weight.assign(kept_share * weight + (1 - kept_share) * fresh)
        networks.reset_optimizer(_renewed_weights(networks.online))


def _renewed_weights(network: Any) -> list[Any]:
    return [weight for name in _RENEWED_HEADS for weight in network.heads[name].weights]


def _fresh_values(shape: tuple[int, ...], key: Key) -> tf.Tensor:
    """Returns a Glorot-uniform kernel, or a bias of zeros."""
    if len(shape) < 2:
        return tf.zeros(shape)
    fans = math.prod(shape[:-2]) * (shape[-2] + shape[-1])
    return math.sqrt(6 / fans) * (2 * key.uniform(shape) - 1)


def _between_0_and_1(latent: tf.Tensor) -> tf.Tensor:
    """Scales each sample by its own lowest and highest value."""
    axes = list(range(1, latent.shape.rank))
    lowest = tf.reduce_min(latent, axes, keepdims=True)
    return (latent - lowest) / (tf.reduce_max(latent, axes, keepdims=True) - lowest + 1e-5)


def augmented(observation: Any, key: Key, rows_per_sample: int = 1) -> Any:
    """Shifts each large image of bytes by a few pixels, repeating its edge, and changes its brightness a little."""

    def augmented_leaf(images: tf.Tensor) -> tf.Tensor:
        axes = [
            axis for axis in range(1, images.shape.rank) if images.shape[axis] >= _SMALLEST_AUGMENTED_SIDE
        ]
        if images.dtype != tf.uint8 or len(axes) != 2:
            return images
        for axis in axes:
            side = images.shape[axis]
            reach = side // _PIXELS_PER_SHIFT
            draws = tf.reshape(key.fold(f"shift/{axis}").uniform_per_sample(rows_per_sample), [-1, 1])
            shifts = tf.cast(draws * (2 * reach + 1), tf.int32) - reach
            pixels = tf.clip_by_value(tf.range(side) + shifts, 0, side - 1)
            images = tf.gather(images, pixels, axis=axis, batch_dims=1)
        noise = tf.clip_by_value(key.fold("brightness").normal_per_sample(rows_per_sample), -2, 2)
        factors = tf.reshape(1 + _BRIGHTNESS_DEVIATION * noise, [-1] + [1] * (images.shape.rank - 1))
        return tf.cast(tf.minimum(tf.cast(images, tf.float32) * factors + 0.5, 255), tf.uint8)

    return tf.nest.map_structure(augmented_leaf, observation)
