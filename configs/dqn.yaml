# DQN for an env of your own with one choice or several as its action; set env.id or env.factory.
# Dueling Double DQN with 3-step returns, which end before an exploratory action. The settings are our own.
actors:
  envs: 8
agent:
  double: true
  dueling: true
  n_step: 3
  hidden_units: [128, 128]
  layer_norm: true
  standardize: true
  target_period_updates: 100
exploration:
  final_epsilon: 0.05
  decay_env_steps: 20_000
optimizer:
  learning_rate: 2.5e-3  # in a much shorter run, 1e-3 tells close actions apart more reliably
  schedule: linear
replay:
  capacity: 50_000  # so that the end of a run no longer learns from the random steps of its start
train:
  env_steps: 100_000
  batch_size: 128
  updates_per_env_step: 0.125
  warmup_env_steps: 2000
  round_env_steps: 256
evaluation:
  episodes: 20
  every_env_steps: 10_000
