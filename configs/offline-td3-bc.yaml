# TD3+BC on a dataset with continuous actions; set dataset.path, and env.id to evaluate in an env.
# Method: Fujimoto and Gu (2021). The rates are raised to suit a short run. For the paper's settings on D4RL, add
# train.updates=1_000_000 optimizer.learning_rate=3e-4 optimizer.schedule=constant agent.target_step=0.005
# agent.q_weight=2.5.
extends: offline-continuous
agent:
  name: td3_bc
