# Pong for a CPU: a small network on standardised 42x42 frames, without sticky actions.
# Our own settings. Scores are not comparable with those under Dopamine's protocol.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0
    img_height: 55
    img_width: 42
    keep_rows: [9, 51]  # the court, without the score
actors:
  envs: 16
agent:
  network: small_cnn
  hidden_units: [128, 64]
  double: true
  dueling: true
  standardize: true
  layer_norm: true
  gamma: 0.98
  n_step: 4
  huber_delta: null
  reward_clip: 1
  target_period_updates: 250
  fit_units: false
  cut_returns: false
  value_min: -10
  value_max: 10
exploration:
  final_epsilon: 0.01
  decay_env_steps: 40_000
optimizer:
  learning_rate: 5e-4
  final_learning_rate: 5e-5
  schedule: linear
  epsilon: 1.5e-5
replay:
  capacity: 100_000
train:
  env_steps: 360_000
  batch_size: 32
  updates_per_env_step: 0.375
  warmup_env_steps: 8000
  round_env_steps: 256
evaluation:
  episodes: 20
  epsilon: 0.001
