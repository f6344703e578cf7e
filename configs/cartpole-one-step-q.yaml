# One-step Q-learning over parallel actors on CartPole, with a target network and no replay.
# Method: Mnih et al. (2016). The settings are our own.
# Departures: one synchronous learner in place of lock-free threads, LayerNorm, and one exploration rate.
extends: cartpole-pqn
agent:
  trace_lambda: 0
  target_network: true
  target_period_updates: 32
train:
  env_steps: 409_600
  round_env_steps: 512
