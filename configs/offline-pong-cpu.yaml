# Discrete CQL for a CPU, on what `hvd-rl record` writes from a pong-cpu run; set dataset.path.
# Method: Kumar et al. (2020). The settings are our own.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0
    img_height: 55
    img_width: 42
    keep_rows: [9, 51]  # the court, without the score
agent:
  name: cql
  network: small_cnn
  standardize: true
  layer_norm: true
  gamma: 0.98
  n_step: 3
  reward_clip: 1
  target_period_updates: 250
  fit_units: false
  value_min: -10
  value_max: 10
optimizer:
  learning_rate: 1e-3
  schedule: linear
  epsilon: 1.5e-5
train:
  updates: 10_000
  batch_size: 64
evaluation:
  episodes: 20
  epsilon: 0.001
