# Beyond The Rainbow on MinAtar Breakout, in a size for CPUs.
# Method: Clark et al. (2025). The settings are our own. It has Young and Tian's convolution in place of the residual
# network, and replays each step eight times, as `minatar-rainbow` does.
env:
  id: MinAtar/Breakout-v0
actors:
  envs: 16
agent:
  name: btr
  network: minatar
  hidden_units: [128, 64]
  gamma: 0.997
  target_period_updates: 125
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.01
  decay: exponential
  decay_env_steps: 40_000
  until_fraction: 0.5
optimizer:
  learning_rate: 5e-4
  epsilon: 3.9e-5  # 0.005 over the batch size
replay:
  capacity: 100_000
train:
  env_steps: 5_000_000
  batch_size: 128
  updates_per_env_step: 0.0625
  warmup_env_steps: 5000
  round_env_steps: 256
evaluation:
  episodes: 30
  every_env_steps: 250_000
