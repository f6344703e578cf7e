# PQN with the Hadamax network on Atari Pong. It needs a GPU.
# Source: Kooi et al. (2025), and purejaxql/networks.py of Jacobkooi/Hadamax. All else is as in `atari-pqn`.
extends: atari-pqn
agent:
  network: hadamax
