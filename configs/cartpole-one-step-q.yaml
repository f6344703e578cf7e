# One-step Q-learning over parallel actors on CartPole, with a target network and no replay.
# Method: Mnih et al. (2016). The settings are our own: many envs stand in for the variety of a replay, and a
# long horizon lets the cart see the end of the track in time.
# Departures: one synchronous learner in place of lock-free threads, LayerNorm, a dueling head, standardised
# observations, and one exploration rate.
extends: cartpole-pqn
actors:
  envs: 128
agent:
  gamma: 0.995
  trace_lambda: 0
  target_network: true
  target_period_updates: 4
  dueling: true
  standardize: true
  hidden_units: [32, 32]
exploration:
  final_epsilon: 0.02
optimizer:
  learning_rate: 1e-2
train:
  env_steps: 409_600
  round_env_steps: 512
  epochs: 2
