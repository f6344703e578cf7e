# DQN on MountainCar, after the RL Zoo's settings.
# Source: hyperparams/dqn.yml in RL Baselines3 Zoo. Its target period of 600 steps is 300 updates.
# Departures: standardised observations, 3-step returns and a falling learning rate, which steady the final
# policy; half the updates; 8 envs in place of one; a policy that lags by one round.
env:
  id: MountainCar-v0
actors:
  envs: 8
agent:
  gamma: 0.98
  n_step: 3
  standardize: true
  hidden_units: [256, 256]
  target_period_updates: 150
  value_min: -50
  value_max: 0
exploration:
  final_epsilon: 0.07
  decay_env_steps: 24_000
optimizer:
  learning_rate: 2e-3
  schedule: linear
replay:
  capacity: 10_000
train:
  env_steps: 120_000
  batch_size: 128
  updates_per_env_step: 0.25
  warmup_env_steps: 1000
  round_env_steps: 128
evaluation:
  episodes: 100
  every_env_steps: 20_000
