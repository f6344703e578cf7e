# PQN on MinAtar Asterix, as published.
# Source: Gallici et al. (2025), and purejaxql/config/alg/pqn_minatar.yaml of mttga/purejaxql.
# They play gymnax's copy of MinAtar. As there, the -v1 ids have only the actions that a game needs, no action is
# sticky, and an episode has at most 1,000 steps.
# Departures: returns bootstrap through that limit, and the last layer starts as in PyTorch.
env:
  id: MinAtar/Asterix-v1
  kwargs:
    sticky_action_prob: 0
  max_episode_steps: 1000
actors:
  envs: 128
agent:
  name: pqn
  network: pqn_minatar
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.05
  decay_env_steps: 1_000_000
optimizer:
  name: radam
  learning_rate: 5e-4
  schedule: linear
train:
  env_steps: 10_000_000
  round_env_steps: 4096
  overlap_acting: false
  batch_size: 128
  epochs: 2
evaluation:
  episodes: 30
  every_env_steps: 1_000_000
