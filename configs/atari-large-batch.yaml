# C51 on Atari Pong with batches of 512, for 4 to 8 GPUs. Untried at that scale.
# Source: Stooke and Abbeel (2018) and their accel_rl examples: each step is used 8 times, there are
# max(32, batch / 32) envs, and Adam's epsilon is 0.01 / batch. The target period stays 8,000 steps.
# Departures: Dopamine's protocol, and a policy that lags by one round.
extends: atari
actors:
  envs: 32
agent:
  name: c51
  target_period_updates: 125
optimizer:
  name: adam
  learning_rate: 7.5e-4
  epsilon: 1.953e-5
train:
  batch_size: 512
  updates_per_env_step: 0.015625
  round_env_steps: 1024
