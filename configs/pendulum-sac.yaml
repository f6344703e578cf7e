# SAC on Pendulum, whose action is continuous.
# Method: Haarnoja et al. (2018). The settings are our own: a small network and few updates, so that it takes seconds.
env:
  id: Pendulum-v1
actors:
  envs: 8
agent:
  name: sac
  gamma: 0.98
  n_step: 3
  hidden_units: [64, 64]
  target_step: 0.02
  fit_units: false
optimizer:
  learning_rate: 3e-3
  schedule: linear
replay:
  capacity: 25_000
train:
  env_steps: 20_000
  batch_size: 256
  updates_per_env_step: 0.25
  warmup_env_steps: 1600
  round_env_steps: 128
evaluation:
  episodes: 100
  every_env_steps: 5000
