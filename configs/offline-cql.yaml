# Discrete CQL on a dataset; set dataset.path, and env.id to evaluate in an env.
# Method: Kumar et al. (2020), on Double DQN. The settings are our own, for tables and small vectors.
agent:
  name: cql
  double: true
  hidden_units: [256, 256]
  target_period_updates: 100
optimizer:
  learning_rate: 3e-4
dataset:
  validation_fraction: 0.15
  verdict_fraction: 0.15
train:
  updates: 10_000
  batch_size: 256
  pick_policy: true
evaluation:
  episodes: 20
  every_updates: 2500
