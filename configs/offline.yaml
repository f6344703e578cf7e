# Behaviour-regularised Q-learning on a dataset; set dataset.path, and env.id to evaluate in an env.
# Held-out episodes pick the checkpoint, and how close to the logger the policy stays.
# The settings are our own, for tables and small vectors.
agent:
  name: brq
  double: true
  dueling: true
  layer_norm: true  # without it, values diverge on noisy logs
  hidden_units: [128]  # so each head has its own, and the model of a step stays simple
  feature_bins: 24
  scale_rewards: true
  huber_delta: null  # a Huber loss or a clipped gradient would play down rare large losses
  target_period_updates: 1
  target_step: 0.25
optimizer:
  name: adamw
  kwargs:
    weight_decay: 0.2
  learning_rate: 8e-3
  schedule: linear
  final_learning_rate: 3e-5
  decay_updates: 4000
  max_gradient_norm: null
dataset:
  validation_fraction: 0.15
  verdict_fraction: 0.15
train:
  updates: 4000  # on a log of tens of thousands of rows, more would learn its chance events
  batch_size: 128
  pick_policy: true
evaluation:
  episodes: 20
  every_updates: 2000
