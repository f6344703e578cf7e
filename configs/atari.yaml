# DQN on Atari Pong, with Dopamine's protocol: sticky actions, whole games, 200 million frames.
# Source: Dopamine's dopamine/tf/agents/dqn/configs/dqn.gin. Its target period of 8,000 steps is 2,000 updates.
# Departures: 8 envs in place of one, a policy that lags by one round of 128 steps, and evaluation over
# 10 games every million steps in place of 125,000 steps every 250,000. Convolutions are unpadded, as in
# Mnih et al. (2015): 1.69 million weights to Dopamine's 4.05. Weights start as in PyTorch, not from Glorot's
# distribution, and RMSProp's mean square starts at 0, not at 1, so the first updates are larger.
env:
  id: ALE/Pong-v5
actors:
  envs: 8
agent:
  network: nature
  reward_clip: 1
  target_period_updates: 2000
  fit_units: false
  cut_returns: false
  value_min: -10
  value_max: 10
exploration:
  final_epsilon: 0.01
  decay_env_steps: 250_000
optimizer:
  name: rmsprop
  learning_rate: 2.5e-4
  epsilon: 1e-5
  max_gradient_norm: null
replay:
  capacity: 1_000_000
train:
  env_steps: 50_000_000
  batch_size: 32
  updates_per_env_step: 0.25
  warmup_env_steps: 20_000
  round_env_steps: 128
evaluation:
  episodes: 10
  every_env_steps: 1_000_000
  epsilon: 0.001
  max_episode_steps: 27_000
