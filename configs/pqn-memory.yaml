# PQN with a GRU, for a small task that needs memory: CartPole without velocities, or your own env.id.
# Method: Gallici et al. (2025). The settings are our own. A batch is 8 sequences of 32 steps.
env:
  id: hvd_rl/CartPoleNoVelocity-v0
actors:
  envs: 32
agent:
  name: pqn
  memory: gru
  memory_units: 32
  sequence_steps: 32
  hidden_units: [32, 64]
  dueling: true
  trace_lambda: 0.95
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.25  # if no episode fails, all Q-values become equal and the policy is lost
  decay_env_steps: 80_000
optimizer:
  learning_rate: 1e-3
  epsilon: 1e-3
  schedule: linear
train:
  env_steps: 409_600
  round_env_steps: 2048
  batch_size: 256
  epochs: 4
evaluation:
  episodes: 20
  every_env_steps: 81_920
