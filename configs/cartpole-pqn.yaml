# PQN on CartPole: Q(lambda) with LayerNorm, with no replay and no target network.
# Method: Gallici et al. (2025). The settings are our own.
env:
  id: CartPole-v1
actors:
  envs: 32
agent:
  name: pqn
  trace_lambda: 0.95
  hidden_units: [128, 128]
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.05
  decay_env_steps: 40_000
optimizer:
  learning_rate: 1e-3
  schedule: linear
train:
  env_steps: 204_800
  round_env_steps: 2048
  batch_size: 256
  epochs: 4
evaluation:
  episodes: 20
  every_env_steps: 40_960
