# Rainbow for an env of your own with Discrete actions; set env.id or env.factory.
# Method: Hessel et al. (2018). The settings are mostly those of `dqn`, and the range of returns is fitted.
extends: dqn
agent:
  name: rainbow
optimizer:
  learning_rate: 1e-3
replay:
  capacity: 100_000
