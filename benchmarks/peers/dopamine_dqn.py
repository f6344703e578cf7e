"""Dopamine's JAX DQN on Pong, with the network, loss and optimizer of `atari`. Prints its result as JSON.

dopamine_dqn.py THREADS STEPS
"""

import json
import sys
import time
from typing import Any

import ale_py  # noqa: F401 (registers the games)
import gin
import jax
from dopamine.discrete_domains import atari_lib
from dopamine.jax.agents.dqn import dqn_agent
from flax import linen


class UnpaddedNature(linen.Module):
    """Dopamine's own pads its convolutions, and so has 4.05 million weights to this one's 1.69."""

    num_actions: int

    @linen.compact
    def __call__(self, x: Any) -> Any:
        x = x.astype("float32") / 255
        for filters, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            x = linen.relu(linen.Conv(filters, (size, size), stride, padding="VALID")(x))
        return atari_lib.DQNNetworkType(
            linen.Dense(self.num_actions)(linen.relu(linen.Dense(512)(x.ravel())))
        )


class Counting(dqn_agent.JaxDQNAgent):
    updates = 0

    def _sample_from_replay_buffer(self) -> None:
        super()._sample_from_replay_buffer()
        self.updates += 1


gin.parse_config(["ReplayBuffer.max_capacity = 10000", "ReplayBuffer.batch_size = 32"])
for name, value in {"learning_rate": 2.5e-4, "beta2": 0.95, "eps": 1e-5, "centered": True}.items():
    gin.bind_parameter(f"create_optimizer.{name}", value)
env = atari_lib.create_atari_environment("Pong", use_legacy_gym=False)
settings = {"network": UnpaddedNature, "optimizer": "rmsprop", "loss_type": "huber"}
agent = Counting(env.action_space.n, min_replay_history=64, epsilon_decay_period=1, seed=0, **settings)
action = agent.begin_episode(env.reset())


def play(steps: int) -> tuple[int, int, float]:
    global action
    updates, began = agent.updates, time.perf_counter()
    for _ in range(steps):
        observation, reward, done, _ = env.step(action)
        if done:
            agent.end_episode(reward)
        action = agent.begin_episode(env.reset()) if done else agent.step(reward, observation)
    return steps, agent.updates - updates, time.perf_counter() - began


play(96)
steady, weights = play(int(sys.argv[2])), sum(part.size for part in jax.tree.leaves(agent.online_params))
batch, whole = len(agent.replay_elements["action"]), [agent.training_steps, agent.updates]
print(json.dumps({"weights": weights, "batch": batch, "whole": whole, "steady": steady}))
