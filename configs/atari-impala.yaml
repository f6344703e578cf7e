# IMPALA on Atari Pong, with its residual network.
# Source: the Atari settings of Espeholt et al. (2018): 32 unrolls of 20 steps in each update, 200 million frames.
# Departures: Adam for RMSProp, a loss that is averaged and not summed, sticky actions and whole games, and a
# policy lag of exactly one update.
env:
  id: ALE/Pong-v5
actors:
  envs: 32
agent:
  name: impala
  network: impala
  reward_clip: 1
  entropy_weight: 0.01
  value_weight: 0.5
  fit_units: false
optimizer:
  learning_rate: 6e-4
  epsilon: 1e-5
  schedule: linear
  max_gradient_norm: 40
train:
  env_steps: 50_000_000
  round_env_steps: 640
  batch_size: 640
evaluation:
  episodes: 10
  every_env_steps: 1_000_000
  epsilon: 0.001
