"""Behaviour cloning copies the logged actions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hvd_rl.agents.agent import Agent, Loss, Networks
from hvd_rl.agents.continuous.actor import LOG_DEVIATION_RANGE, Actor
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.networks.distributions import Categorical, Mixed
from hvd_rl.networks.masking import cross_entropy
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


class BC(Agent):
    name = "bc"
    imitates_without_rewards = True
    Settings = OffPolicySettings
    defaults: ClassVar[Mapping[str, Any]] = {"replay.prioritized": False}
    refused_keys = dict(Agent.refused_keys) | dict.fromkeys(
        ["agent.head", "agent.dueling", "agent.noisy", "agent.munchausen_scale", "agent.cql_weight"],
        "bc copies the logged actions and has no Q-values for this to act on.",
    )
    epsilon_greedy = False

    def problems(self, config: Config) -> Iterator[Problem]:
        if config.online:
            yield Problem("agent.name", "bc copies the actions in a dataset. Use it on the offline preset.")
        yield from super().problems(config)

    def unused_keys(self) -> dict[str, str]:
        # It ignores `agent.gamma` too, but off-policy evaluation reads that.
        return dict.fromkeys(["agent.n_step", "agent.reward_clip"], "")

    def takes(self, action: ActionSpec) -> bool:
        return True

    def network(self, task: TaskSpec, frame_stack: int, seed: int = 0) -> Network:
        if task.action.continuous:
            return ContinuousBC(self.settings).network(task, frame_stack, seed)
        return super().network(task, frame_stack, seed)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.policy_heads import BoxScale, LogDeviation, PolicyHead, policy_width

        heads: dict[str, Any] = {
            "policy": PolicyHead([*widths, policy_width(action)], layer_norm=self.settings.layer_norm)
        }
        if action.box:
            heads |= {"log_deviation": LogDeviation(action.box.count), "box_scale": BoxScale(action.box)}
        return heads

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        spec = networks.online.task.action
        outputs = networks.online(batch.observation).policy
        if spec.discrete:
            losses = cross_entropy(outputs, batch.action, batch.mask)
        elif spec.box:
            return _mixed_loss(outputs, batch, spec, spec.box)
        else:
            losses = -Categorical(outputs, batch.mask, spec).log_prob(batch.action)
        return Loss(losses, losses, {})


def _mixed_loss(outputs: tf.Tensor, batch: Batch, spec: ActionSpec, box: ActionSpec) -> Loss:
    """Fits the quantities' means by least squares, with the bounds at -1 and 1, and only their spread by likelihood.

    The likelihood's gradient grows as a fit becomes exact, and would drown that of the choices.
    """
    policy = Mixed(outputs, batch.mask, spec)
    choices, quantities = policy.split(batch.action)
    low, high = box.finite_bounds
    radius = np.where(low < high, (high - low) / 2, 1).astype(np.float32)
    squared_errors = tf.square((quantities - policy.quantities.mode()) / radius)
    fit = tf.reduce_sum(squared_errors, axis=-1) - policy.choices.log_prob(choices)
    log_deviation = tf.maximum(outputs[:, -box.count :] - np.log(radius), LOG_DEVIATION_RANGE[0])
    spread = log_deviation + 0.5 * tf.stop_gradient(squared_errors) * tf.exp(-2 * log_deviation)
    losses = fit + tf.reduce_sum(spread, axis=-1)
    return Loss(losses, fit, {"squared_error": tf.reduce_mean(squared_errors, axis=-1)})


class ContinuousBC(Actor):
    """Stands in for `BC` where actions are a Box, and fits a Gaussian to them."""

    imitates_without_rewards = True

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.policy_heads import LogDeviation

        return super().heads(widths, action) | {"log_deviation": LogDeviation(action.count)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        policy = self.gaussian(online, online.features(batch.observation))
        action = online.heads["units"].from_env(batch.action)
        squared_error = tf.reduce_mean(tf.square(action - policy.mode()), axis=-1)
        return Loss(-policy.log_prob(action), squared_error, {"squared_error": squared_error})
