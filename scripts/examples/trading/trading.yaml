# Double DQN that holds either cash or one asset. The settings are our own, and are not tuned to any market.
# train.py adds the price file and actors.python.
env:
  factory: market.py:Market
  kwargs:
    simulator: tensortrade
    fee: 0.001  # of each trade's value
    window: 16  # returns in an observation
    episode_bars: 128
    held_out_fraction: 0.2
  info_metrics: [net_return, buy_and_hold_return, trades]
actors:
  envs: 8
  processes: 2  # steps are quick, and each process has to import the simulator
agent:
  double: true
  gamma: 0.9
  hidden_units: [64, 64]
  standardize: true  # by the warm-up's steps, so held-out prices play no part in it
  target_period_updates: 50
exploration:
  decay_env_steps: 10_000
optimizer:
  learning_rate: 1e-3
  schedule: linear
train:
  env_steps: 20_000
  batch_size: 128
  updates_per_env_step: 0.125
  round_env_steps: 256
evaluation:
  # Once, at the end: choosing among policies by the held-out period would be training on it.
  episodes: 1
  max_episode_steps: 1_000_000_000
  env_kwargs:
    period: held_out
