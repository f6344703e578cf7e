# PPO on Pendulum, whose action is continuous.
# Method: Schulman et al. (2017). The settings are our own.
env:
  id: Pendulum-v1
actors:
  envs: 16
agent:
  name: ppo
  gamma: 0.9
  entropy_weight: 0
  standardize: true
  hidden_units: [64, 64]
  fit_units: false
optimizer:
  learning_rate: 2e-3
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 0.5
train:
  env_steps: 204_800
  round_env_steps: 2048
  batch_size: 256
  epochs: 10
evaluation:
  episodes: 100
  every_env_steps: 40_960
