# Rainbow on MinAtar Breakout.
# Source: Revisiting Rainbow (Obando-Ceron and Castro, 2021) for the optimizer, the warm-up and the schedule of
# one update per 4 steps; Hessel et al. (2018) for the parts.
# Departures: the dense layer of Young and Tian's network, 8 envs, and a policy that lags by one round.
extends: minatar
agent:
  name: rainbow
  target_period_updates: 250
optimizer:
  name: adam
  learning_rate: 2.5e-4
  epsilon: 3.125e-4
  max_gradient_norm: 10
train:
  updates_per_env_step: 0.25
  warmup_env_steps: 1000
