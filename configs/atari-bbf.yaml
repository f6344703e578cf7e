# Bigger, Better, Faster on Atari Pong, for 100,000 steps: no sticky actions, and a lost life ends an episode.
# Scores are of whole games. It needs a GPU.
# Source: Schwarzer et al. (2023), and bigger_better_faster/bbf/configs/BBF.gin of google-research/google-research.
# That has 2 updates a step. For the paper's 8, set train.updates_per_env_step=8.
# Departures: 4 envs in place of one, so that up to 4 ranks have one each; a policy that lags by one round of 8 steps;
# brightened pixels are cut at 255; and Adam's count of steps goes on through a reset.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0
    noop_max: 30
    episodic_life: true
actors:
  envs: 4
agent:
  name: bbf
  network: bbf
  gamma: 0.997
  reward_clip: 1
  value_min: -10
  value_max: 10
  fit_units: false
  cut_returns: false
exploration:
  initial_epsilon: 0
  final_epsilon: 0
optimizer:
  name: adamw
  kwargs:
    weight_decay: 0.1
  decays_biases: false
  learning_rate: 1e-4
  epsilon: 1.5e-4
  max_gradient_norm: null
replay:
  capacity: 200_000
train:
  env_steps: 100_000
  batch_size: 32
  updates_per_env_step: 2
  warmup_env_steps: 2000
  round_env_steps: 8
evaluation:
  episodes: 100
  epsilon: 0.001
  env_kwargs:
    episodic_life: false
