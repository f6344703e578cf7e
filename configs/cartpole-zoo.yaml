# DQN on CartPole, with the RL Zoo's settings and amount of work.
# Source: hyperparams/dqn.yml in RL Baselines3 Zoo. Its target period of 10 steps comes to one copy per 128 updates.
# Departures: 8 envs in place of one, a policy that lags by one round, and a decay that starts after the warm-up.
env:
  id: CartPole-v1
actors:
  envs: 8
agent:
  hidden_units: [256, 256]
  target_period_updates: 128
  value_min: 0
  value_max: 100
  fit_units: false
  cut_returns: false
exploration:
  initial_epsilon: 0.88
  final_epsilon: 0.04
  decay_env_steps: 7000
optimizer:
  learning_rate: 2.3e-3
replay:
  capacity: 100_000
train:
  env_steps: 50_000
  batch_size: 64
  updates_per_env_step: 0.5
  warmup_env_steps: 1000
  round_env_steps: 256
evaluation:
  episodes: 20
