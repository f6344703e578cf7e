"""Behaviour cloning: copies the logged actions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Agent, Loss, Networks, Problems
from hvd_rl.agents.continuous.actor import Actor
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.masking import cross_entropy
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


class BC(Agent):
    name = "bc"
    defaults = DQN.defaults | {"agent.dueling": False, "agent.noisy": False, "replay.prioritized": False}

    def problems(self, config: Config) -> Problems:
        for key, plain in self.defaults.items():
            if key.startswith("agent.") and config.value(key) != plain:
                yield key, "bc copies the logged actions and has no Q-values for this to act on."
        if config.online:
            yield "agent.name", "bc copies the actions in a dataset. Use it on the offline preset."
        yield from super().problems(config)

    def used_keys(self, config: Config) -> set[str]:
        # Fitted Q evaluation reads the last.
        return {"replay.", "evaluation.sample", "agent.burn_in_steps", "agent.gamma"}

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete or bool(action.low)

    def network(self, task: TaskSpec, frame_stack: int, seed: int = 0) -> Network:
        agent = ContinuousBC(self.settings) if task.action.low else self
        return Agent.network(agent, task, frame_stack, seed)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import PolicyHead

        return {"policy": PolicyHead([*widths, action.count], layer_norm=self.settings.layer_norm)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        losses = cross_entropy(networks.online(batch.observation).policy, batch.action, batch.mask)
        return Loss(losses, losses, {})


class ContinuousBC(Actor):
    """Stands in for `BC` where actions are a Box, and fits a Gaussian to them."""

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import LogDeviation

        return super().heads(widths, action) | {"log_deviation": LogDeviation(action.count)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        policy = self.gaussian(online, online.features(batch.observation))
        action = online.heads["units"].from_env(batch.action)
        error = tf.reduce_mean(tf.square(action - policy.mode()), axis=-1)
        return Loss(-policy.log_prob(action), error, {"squared_error": error})
