# Double DQN on MountainCar, with the RL Zoo's number of steps, batch and first learning rate.
# Source: hyperparams/dqn.yml in RL Baselines3 Zoo.
# Departures: 8-step returns, a shorter decay and a larger replay, which find the goal and remember it; a
# falling learning rate, which steadies the final policy; gamma 0.99; a smaller network; half the updates;
# 8 envs in place of one; a policy that lags by one round.
env:
  id: MountainCar-v0
actors:
  envs: 8
agent:
  double: true
  n_step: 8
  hidden_units: [128, 128]
  target_period_updates: 250
  value_min: -100
  value_max: 0
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.03
  decay_env_steps: 5000
optimizer:
  learning_rate: 4e-3
  schedule: linear
replay:
  capacity: 60_000
train:
  env_steps: 120_000
  batch_size: 128
  updates_per_env_step: 0.25
  warmup_env_steps: 1000
  round_env_steps: 256
evaluation:
  episodes: 100
  every_env_steps: 40_000
