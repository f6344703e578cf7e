# IMPALA on CartPole: V-trace corrects for the round that the actors lag behind.
# Method: Espeholt et al. (2018). The settings are our own.
env:
  id: CartPole-v1
actors:
  envs: 16
agent:
  name: impala
  gamma: 0.98
  entropy_weight: 0.01
  hidden_units: [64, 64]
  fit_units: false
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
  every_env_steps: 40_960
