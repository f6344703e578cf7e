# Offline REM on Atari logs such as the DQN Replay dataset; set dataset.path, and env.id to evaluate.
# Source: batch_rl/fixed_replay/configs/rem.gin (Agarwal et al., 2020), for 200 iterations of 62,500 updates.
# Departures: batches are uniform over the whole log and not over five files at a time; a fixed number of
# evaluation games; 1% of the episodes are held out.
agent:
  name: rem
  network: nature
  reward_clip: 1
  target_period_updates: 2000
  fit_units: false
  value_min: -10
  value_max: 10
optimizer:
  learning_rate: 5e-5
  epsilon: 3.125e-4
  max_gradient_norm: null
env:
  frame_stack: 4
dataset:
  validation_fraction: 0.01
train:
  updates: 12_500_000
  batch_size: 32
evaluation:
  episodes: 10
  every_updates: 62_500
  epsilon: 0.001
