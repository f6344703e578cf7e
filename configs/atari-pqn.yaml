# PQN on Atari Pong.
# Source: CleanRL's cleanrl/pqn_atari_envpool.py, after Gallici et al. (2025).
# Departures: Adam for RAdam, LayerNorm only after the dense layer, sticky actions and whole games, and a
# policy that lags by one round.
env:
  id: ALE/Pong-v5
actors:
  envs: 8
agent:
  name: pqn
  network: nature
  reward_clip: 1
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.01
  decay_env_steps: 1_000_000
optimizer:
  learning_rate: 2.5e-4
  schedule: linear
train:
  env_steps: 10_000_000
  round_env_steps: 1024
  batch_size: 256
  epochs: 4
evaluation:
  episodes: 10
  every_env_steps: 1_000_000
  epsilon: 0.001
