"""Actors of several strengths for Box actions, which an offline agent learns beside its own from the same critics.

One copies the behaviour policy. Each other maximises Q + weight * log(the behaviour policy's density), as `brq`'s
policies do, so that held-out episodes can choose how far to stray from the log. Nothing else learns from them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Candidate, Loss
from hvd_rl.agents.continuous.actor import LOG_DEVIATION_RANGE, ActorWithCritics
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.random_key import Key, one_hot_per_sample
from hvd_rl.networks.weights import Weights, with_head_from
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_HEAD = "candidates"
_BEHAVIOUR_WEIGHTS = (
    0.002,
    0.01,
    0.03,
    0.1,
    0.3,
)  # in the critics' unit, which is about a reward's deviation
_CLONE_WEIGHT = 1000.0  # stands for infinity, which JSON lacks
# How far an actor may go from the behaviour policy's mean, in its deviations. Beyond that the critics only guess.
_MAX_DEVIATIONS = 2.5


class WithCandidateActors(ActorWithCritics):
    """Its head `candidates` gives the behaviour policy's mean, each weight's action, and the log deviations."""

    _is_offline = False

    @property
    def leaves_strength_open(self) -> bool:
        """Whether the user has not said how far the agent's own actor strays from the log."""
        raise NotImplementedError

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.dense import Stream

        heads = super().heads(widths, action)
        settings = self.settings
        if self.leaves_strength_open and action.continuous and not (settings.recurrent or settings.loss):
            outputs = (2 + len(_BEHAVIOUR_WEIGHTS)) * action.count
            heads[_HEAD] = Stream([*self.head_widths(widths), outputs], layer_norm=settings.layer_norm)
        return heads

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        self._is_offline = True

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """The candidates start afresh, whether or not the other run had any."""
        super().warm_start(network, with_head_from(network.state_dict(), _HEAD, weights), place)

    def candidates(self, network: Network) -> list[Candidate]:
        """Returns weights in which each of these actors takes the place of the agent's own, and that one too."""
        weights = network.state_dict()
        if _HEAD not in network.heads:
            return [Candidate(weights)]
        head = network.heads[_HEAD]
        elements = network.task.action.count
        candidates = []
        for index, behaviour_weight in enumerate((_CLONE_WEIGHT, *_BEHAVIOUR_WEIGHTS)):
            actor = {name: weights[f"heads/{_HEAD}/{name}"] for name in head.named_weights}
            for name in head.output_names:
                actor[name] = actor[name][..., index * elements : (index + 1) * elements]
            in_place = {f"heads/policy/{name}": array for name, array in actor.items()}
            candidates.append(Candidate(weights | in_place, behaviour_weight))
        return [*candidates, Candidate(weights)]

    def with_candidates_loss(
        self, loss: Loss, network: Network, features: tf.Tensor, batch: Batch, key: Key
    ) -> Loss:
        """Adds the candidates' loss. Each sample trains the clone and one other, so a critic runs only once more."""
        if _HEAD not in network.heads or not self._is_offline:
            return loss
        features = tf.stop_gradient(features)
        units = network.heads["units"]
        count = len(_BEHAVIOUR_WEIGHTS)
        outputs = tf.reshape(network.heads[_HEAD](features, None), [-1, 2 + count, network.task.action.count])

        mean = units.squash(outputs[:, 0])
        log_deviation = tf.maximum(outputs[:, -1], 2 * LOG_DEVIATION_RANGE[0])
        deviation = tf.stop_gradient(tf.exp(tf.clip_by_value(log_deviation, *LOG_DEVIATION_RANGE)))
        error = self.in_units(network, batch.action) - mean
        variance = tf.stop_gradient(tf.square(error)) + tf.exp(2 * LOG_DEVIATION_RANGE[0])
        deviation_loss = 0.1 * (log_deviation + 0.5 * variance * tf.exp(-2 * log_deviation))

        chosen = one_hot_per_sample(key.fold(_HEAD), count)
        action = units.squash(tf.reduce_sum(outputs[:, 1:-1] * chosen[:, :, None], axis=1))
        weight = tf.reduce_sum(chosen * tf.constant(_BEHAVIOUR_WEIGHTS), axis=1, keepdims=True)
        slope = self.critics(network).slope(features, action)
        better = tf.stop_gradient(units.clip(_step_uphill(action, slope / weight, mean, deviation)))

        squared_errors = 0.5 * (tf.square(error) + tf.square(action - better)) / deviation
        candidates_loss = tf.reduce_mean(squared_errors + deviation_loss, axis=-1)
        return loss._replace(losses=loss.losses + candidates_loss)


def _step_uphill(action: tf.Tensor, slope: tf.Tensor, mean: tf.Tensor, deviation: tf.Tensor) -> tf.Tensor:
    """Returns the action after a step up Q / weight + log(density), whose first term has this `slope`.

    A step is at most one deviation long, so that the boldest actor's gradients do not drown the others'.
    """
    z_score = (action - mean) / deviation
    z_score += tf.clip_by_value(slope * deviation - z_score, -1.0, 1.0)
    distance = tf.sqrt(tf.reduce_mean(tf.square(z_score), axis=-1, keepdims=True))
    return mean + deviation * z_score / tf.maximum(distance / _MAX_DEVIATIONS, 1.0)
