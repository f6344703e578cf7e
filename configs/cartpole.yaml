# Dueling Double DQN on CartPole, tuned to be quick and steady.
# Our own settings: large batches and few updates, so that little time goes to the allreduce.
# Its actions differ little in value, and the dueling head is what keeps the cart from drifting away.
env:
  id: CartPole-v1
actors:
  envs: 16
agent:
  double: true
  dueling: true
  n_step: 5
  hidden_units: [128, 128]
  layer_norm: true
  target_period_updates: 50
  value_min: 0
  value_max: 100
  fit_units: false
  cut_returns: false
exploration:
  final_epsilon: 0.05
  decay_env_steps: 20_000
optimizer:
  learning_rate: 1e-3
  schedule: linear
replay:
  capacity: 100_000
train:
  env_steps: 60_000
  batch_size: 256
  updates_per_env_step: 0.0625
  warmup_env_steps: 1000
  round_env_steps: 256
evaluation:
  episodes: 20
  every_env_steps: 20_000
