# R2D2 for a small task that needs memory: CartPole without velocities, or your own env.id.
# Method: Kapturowski et al. (2019). The settings are our own. A batch is 16 sequences of 32 steps.
env:
  id: hvd_rl/CartPoleNoVelocity-v0
actors:
  envs: 32
agent:
  name: r2d2
  gamma: 0.997
  n_step: 10
  memory_units: 32
  sequence_steps: 32
  burn_in_steps: 8
  hidden_units: [32, 64]
  layer_norm: true
  target_period_updates: 25
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.25  # so that the replay goes on getting failures
  decay_env_steps: 20_000
optimizer:
  learning_rate: 1.5e-3
  schedule: linear
replay:
  capacity: 300_000
train:
  env_steps: 300_000
  batch_size: 512
  updates_per_env_step: 0.025
  warmup_env_steps: 2000
  round_env_steps: 640
evaluation:
  episodes: 20
  every_env_steps: 50_000
