"""Behaviour cloning: copies the logged actions."""

from __future__ import annotations

from typing import Any

from hvd_rl.agents.agent import Agent, Loss, Networks, Problems
from hvd_rl.agents.dqn import DQN
from hvd_rl.config.settings import Config
from hvd_rl.networks.masking import cross_entropy
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec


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
        return {"replay.", "evaluation.sample", "agent.gamma"}  # fitted Q evaluation reads the last

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads import PolicyHead

        return {"policy": PolicyHead([*widths, action.count], layer_norm=self.settings.layer_norm)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        losses = cross_entropy(networks.online(batch.observation).policy, batch.action, batch.mask)
        return Loss(losses, losses, {})
