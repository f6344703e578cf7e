# DQN on MinAtar Breakout, with the settings of Young and Tian (2019).
# Source: MinAtar's examples/dqn.py. The -v0 ids have all six actions, as in the paper.
# Departures: 8 envs in place of one, and a policy that lags by one round of 128 steps.
env:
  id: MinAtar/Breakout-v0
actors:
  envs: 8
agent:
  network: minatar
  target_period_updates: 1000
  value_min: 0
  value_max: 25
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.1
  decay_env_steps: 100_000
optimizer:
  name: rmsprop_torch
  learning_rate: 2.5e-4
  epsilon: 0.01
  max_gradient_norm: null
replay:
  capacity: 100_000
train:
  env_steps: 5_000_000
  batch_size: 32
  updates_per_env_step: 1
  warmup_env_steps: 5000
  round_env_steps: 128
evaluation:
  episodes: 30
  every_env_steps: 250_000
