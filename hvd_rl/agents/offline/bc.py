"""Behaviour cloning copies the logged actions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from hvd_rl.agents.agent import Agent, Loss, Networks
from hvd_rl.agents.continuous.actor import Actor
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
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
        return action.discrete or action.continuous

    def network(self, task: TaskSpec, frame_stack: int, seed: int = 0) -> Network:
        if task.action.continuous:
            return ContinuousBC(self.settings).network(task, frame_stack, seed)
        return super().network(task, frame_stack, seed)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.policy_heads import PolicyHead

        return {"policy": PolicyHead([*widths, action.count], layer_norm=self.settings.layer_norm)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        losses = cross_entropy(networks.online(batch.observation).policy, batch.action, batch.mask)
        return Loss(losses, losses, {})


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
