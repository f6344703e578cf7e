# DQN on LunarLander, after the RL Zoo's settings. Needs the box2d extra.
# Source: hyperparams/dqn.yml in RL Baselines3 Zoo.
# Departures: Double Q-learning, 3-step returns and a falling learning rate, which steady the final policy;
# half the updates; 8 envs in place of one; a warm-up; a policy that lags by one round.
env:
  id: LunarLander-v3
actors:
  envs: 8
agent:
  double: true
  n_step: 3
  hidden_units: [256, 256]
  target_period_updates: 125
  value_min: -200
  value_max: 200
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.1
  decay_env_steps: 12_000
optimizer:
  learning_rate: 6.3e-4
  schedule: linear
replay:
  capacity: 50_000
train:
  env_steps: 100_000
  batch_size: 128
  updates_per_env_step: 0.5
  warmup_env_steps: 1000
  round_env_steps: 256
evaluation:
  episodes: 50
  every_env_steps: 50_000
