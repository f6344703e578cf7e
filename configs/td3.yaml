# TD3 for a simulator of your own with Box actions; set env.id or env.factory.
# Method and settings: Fujimoto et al. (2018), as in its authors' later code.
extends: sac
agent:
  name: td3
