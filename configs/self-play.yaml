# DQN for a PettingZoo game of two, against itself and its earlier snapshots; set env.factory.
# The settings are our own. It keeps exploring, since an opponent may lead the game anywhere.
extends: dqn
actors:
  envs: 64
  processes: 4
agent:
  network: mlp
  hidden_units: [256, 256]
  n_step: 1
exploration:
  final_epsilon: 0.2
  decay_env_steps: 50_000
optimizer:
  learning_rate: 1e-3
replay:
  capacity: 100_000
self_play:
  snapshots: 10
  every_env_steps: 20_000
train:
  env_steps: 300_000
  batch_size: 256
  updates_per_env_step: 0.0625
  round_env_steps: 1024
evaluation:
  episodes: 200
  every_env_steps: 50_000
