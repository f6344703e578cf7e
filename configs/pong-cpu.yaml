# Pong for a CPU: a small network on 42x42 frames, without sticky actions. Untuned.
# Our own settings. Scores are not comparable with those under Dopamine's protocol.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0
    img_height: 42
    img_width: 42
actors:
  envs: 16
agent:
  network: small_cnn
  layer_norm: true
  n_step: 3
  huber_delta: null
  reward_clip: 1
  target_period_updates: 500
exploration:
  final_epsilon: 0.01
  decay_env_steps: 80_000
optimizer:
  learning_rate: 3e-4
  epsilon: 1.5e-5
replay:
  capacity: 100_000
train:
  env_steps: 350_000
  batch_size: 32
  updates_per_env_step: 0.5
  warmup_env_steps: 10_000
  round_env_steps: 256
evaluation:
  episodes: 20
  epsilon: 0.001
