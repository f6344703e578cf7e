# Beyond The Rainbow on Atari Pong: sticky actions, whole games, 200 million frames. It needs a GPU.
# Source: Clark et al. (2025), and main.py, Agent.py and PER.py of VIPTankz/BeyondTheRainbowICML.
# Where the paper and that code differ, this follows the code: there are no importance weights, epsilon decays
# exponentially and is 0 in the second half, and Munchausen's bonus comes from the online network.
# Departures: each env has noise of its own; the bonus reuses the loss's quantiles; acting takes evenly spaced
# quantiles; pooling pads only the far edge of an even side; the policy lags by one round of 256 steps; and evaluation
# is every million steps, with an epsilon of 0.01 throughout.
env:
  id: ALE/Pong-v5
actors:
  envs: 64
agent:
  name: btr
  network: btr
  gamma: 0.997
  reward_clip: 1
  target_period_updates: 500
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.01
  decay: exponential
  decay_env_steps: 2_000_000
  until_fraction: 0.5
optimizer:
  learning_rate: 1e-4
  epsilon: 1.95e-5  # 0.005 over the batch size
replay:
  capacity: 1_048_576
train:
  env_steps: 50_000_000
  batch_size: 256
  updates_per_env_step: 0.015625  # one update for each step of the 64 envs
  warmup_env_steps: 200_000
  round_env_steps: 256
evaluation:
  episodes: 100
  every_env_steps: 1_000_000
  epsilon: 0.01
