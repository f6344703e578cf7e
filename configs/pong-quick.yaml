# Pong in four minutes on two cores, under `horovodrun -np 2`.
# It is `pong-cpu` with a cheaper update (three narrower frames, no Double Q-learning), priorities and a higher rate.
# Our own settings. Scores are not comparable with those under Dopamine's protocol.
env:
  id: ALE/Pong-v5
  frame_stack: 3
  kwargs:
    repeat_action_probability: 0
    img_height: 55
    img_width: 36
    keep_rows: [9, 51]  # the court, without the score
actors:
  envs: 32
agent:
  network: small_cnn
  hidden_units: [128, 64]
  dueling: true
  standardize: true
  layer_norm: true
  gamma: 0.98
  n_step: 5
  huber_delta: null
  reward_clip: 1
  target_period_updates: 150
  fit_units: false
  cut_returns: false
  value_min: -10
  value_max: 10
exploration:
  final_epsilon: 0.01
  decay_env_steps: 25_000
optimizer:
  learning_rate: 1e-3
  final_learning_rate: 5e-5
  schedule: linear
  epsilon: 1.5e-5
replay:
  capacity: 100_000
  prioritized: true
train:
  env_steps: 200_000
  batch_size: 48
  updates_per_env_step: 0.25
  warmup_env_steps: 8000
  round_env_steps: 256
evaluation:
  episodes: 8
  epsilon: 0.001
