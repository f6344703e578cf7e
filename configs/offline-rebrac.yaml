# ReBRAC on a dataset with continuous actions; set dataset.path, and env.id to evaluate in an env.
# Method: Tarasov et al. (2023). Held-out episodes pick the checkpoint and both penalties, unless you set
# agent.actor_penalty and agent.critic_penalty. The target moves faster, to suit a short run. For the paper's settings
# on D4RL's locomotion, add both penalties and train.updates=1_000_000 train.batch_size=1024 optimizer.schedule=constant
# agent.target_step=0.005 agent.standardize=false.
extends: offline-continuous
agent:
  name: rebrac
  hidden_units: [256, 256, 256]
  target_step: 0.04
