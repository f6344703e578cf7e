"""Dopamine's JAX DQN on Pong, in steady state: dopamine_dqn.py THREADS STEPS. Prints env steps per second."""

import sys
import time

import ale_py  # noqa: F401 (registers the games)
import gin
from dopamine.discrete_domains import atari_lib
from dopamine.jax.agents.dqn import dqn_agent

gin.parse_config(["ReplayBuffer.max_capacity = 10000", "ReplayBuffer.batch_size = 32"])
env = atari_lib.create_atari_environment("Pong", use_legacy_gym=False)
agent = dqn_agent.JaxDQNAgent(env.action_space.n, min_replay_history=256, epsilon_decay_period=1, seed=0)
action = agent.begin_episode(env.reset())


def seconds_for(steps: int) -> float:
    global action
    began = time.perf_counter()
    for _ in range(steps):
        observation, reward, done, _ = env.step(action)
        if done:
            agent.end_episode(reward)
        action = agent.begin_episode(env.reset()) if done else agent.step(reward, observation)
    return time.perf_counter() - began


seconds_for(288)
print(int(sys.argv[2]) / seconds_for(int(sys.argv[2])))
