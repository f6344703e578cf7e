# IQL on a dataset with continuous actions; set dataset.path, and env.id to evaluate in an env.
# Method: Kostrikov et al. (2022). The rates are raised to suit a short run. For the paper's settings on D4RL,
# add train.updates=1_000_000 optimizer.learning_rate=3e-4 agent.target_step=0.005 agent.advantage_weight=3.
# Held-out episodes pick the checkpoint, and how close to the logger the policy stays.
agent:
  name: iql
  standardize: true
optimizer:
  learning_rate: 1e-3
  schedule: cosine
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
