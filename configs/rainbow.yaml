# Rainbow for an env of your own with Discrete actions; set env.id or env.factory.
# Method: Hessel et al. (2018). The settings are those of `dqn`, and the range of returns is fitted.
extends: dqn
agent:
  name: rainbow
