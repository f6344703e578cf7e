# PPO with a GRU, for a small task that needs memory: CartPole without velocities, or your own env.id.
# Method: Schulman et al. (2017). The settings are our own. A batch is 8 sequences of 32 steps.
env:
  id: hvd_rl/CartPoleNoVelocity-v0
actors:
  envs: 32
agent:
  name: ppo
  gamma: 0.995
  memory: gru
  memory_units: 32
  sequence_steps: 32
  hidden_units: [64]
  standardize: true
  normalize_rewards: true
  fit_units: false
optimizer:
  learning_rate: 1.5e-3
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 0.5
train:
  env_steps: 204_800
  round_env_steps: 1024
  batch_size: 256
  epochs: 4
evaluation:
  episodes: 20
  every_env_steps: 40_960
