# IMPALA for an env of your own with any kind of action; set env.id or env.factory. It acts while it learns.
# Method: Espeholt et al. (2018). The settings are our own.
actors:
  envs: 16
agent:
  name: impala
  entropy_weight: 0.001
  hidden_units: [64, 64]
optimizer:
  learning_rate: 2e-3
  schedule: linear
  max_gradient_norm: 40
train:
  env_steps: 204_800
  round_env_steps: 512
  batch_size: 128
evaluation:
  episodes: 20
  every_env_steps: 20_480
