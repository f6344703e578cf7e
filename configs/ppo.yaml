# PPO for an env of your own with any kind of action; set env.id or env.factory.
# Method: Schulman et al. (2017). The settings are our own.
actors:
  envs: 8
agent:
  name: ppo
  hidden_units: [64, 64]
  standardize: true
optimizer:
  learning_rate: 1e-3
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 0.5
train:
  env_steps: 204_800
  round_env_steps: 1024
  batch_size: 128
  epochs: 10
evaluation:
  episodes: 20
  every_env_steps: 20_480
