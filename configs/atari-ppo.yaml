# PPO on Atari Pong.
# Source: the Atari settings of Schulman et al. (2017), whose value weight of 1 is on the whole squared error.
# Departures: the Nature CNN, a clip range that does not shrink, gradient clipping, sticky actions and whole games.
env:
  id: ALE/Pong-v5
actors:
  envs: 8
agent:
  name: ppo
  network: nature
  reward_clip: 1
  clip_range: 0.1
  entropy_weight: 0.01
  value_weight: 2
  fit_units: false
optimizer:
  learning_rate: 2.5e-4
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 0.5
train:
  env_steps: 10_000_000
  round_env_steps: 1024
  batch_size: 256
  epochs: 3
evaluation:
  episodes: 10
  every_env_steps: 1_000_000
  epsilon: 0.001
