# PPO on CartPole.
# Method: Schulman et al. (2017). The settings are our own.
env:
  id: CartPole-v1
actors:
  envs: 16
agent:
  name: ppo
  gamma: 0.98
  trace_lambda: 0.8
  entropy_weight: 0
  hidden_units: [64, 64]
  fit_units: false
optimizer:
  learning_rate: 1e-3
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 0.5
train:
  env_steps: 102_400
  round_env_steps: 512
  batch_size: 256
  epochs: 10
evaluation:
  episodes: 20
  every_env_steps: 20_480
