# PQN on Atari Pong, as published: no sticky actions, up to 30 no-ops, and a lost life ends an episode.
# Scores are of whole games.
# Source: Gallici et al. (2025), and purejaxql/config/alg/pqn_atari.yaml of mttga/purejaxql.
# Departures: the last layer starts as in PyTorch, and evaluation plays 10 games every million steps.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0
    noop_max: 30
    episodic_life: true
actors:
  envs: 128
agent:
  name: pqn
  network: pqn_nature
  reward_clip: 1
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.001
  decay_env_steps: 5_000_000
optimizer:
  name: radam
  learning_rate: 2.5e-4
train:
  env_steps: 50_000_000
  round_env_steps: 4096
  overlap_acting: false
  batch_size: 128
  epochs: 2
evaluation:
  episodes: 10
  every_env_steps: 1_000_000
  env_kwargs:
    episodic_life: false
