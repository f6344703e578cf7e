# PQN for an env of your own with Discrete actions; set env.id or env.factory. It suits many quick envs.
# Method: Gallici et al. (2025). The settings are our own.
actors:
  envs: 32
agent:
  name: pqn
  trace_lambda: 0.95
  dueling: true
  hidden_units: [128, 128]
exploration:
  final_epsilon: 0.05
  decay_env_steps: 40_000
optimizer:
  learning_rate: 1e-3
  schedule: linear
train:
  env_steps: 204_800
  round_env_steps: 1024
  batch_size: 256
  epochs: 4
evaluation:
  episodes: 20
  every_env_steps: 20_480
