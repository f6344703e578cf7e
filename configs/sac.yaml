# SAC for a simulator of your own with Box actions; set env.id or env.factory.
# Method and settings: Haarnoja et al. (2018), as in Stable-Baselines3.
actors:
  envs: 4
agent:
  name: sac
  standardize: true
optimizer:
  learning_rate: 3e-4
replay:
  capacity: 1_000_000
train:
  env_steps: 100_000
  batch_size: 256
  updates_per_env_step: 1
  warmup_env_steps: 5000
  round_env_steps: 64
evaluation:
  every_env_steps: 10_000
