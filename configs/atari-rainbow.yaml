# Rainbow on Atari Pong, with all six of its parts and Dopamine's protocol.
# Source: Hessel et al. (2018). Their target period of 32,000 frames is 2,000 updates.
# Departures: sticky actions and whole games, as in Dopamine; 8 envs; a policy that lags by one round.
extends: atari
agent:
  name: rainbow
optimizer:
  name: adam
  learning_rate: 6.25e-5
  epsilon: 1.5e-4
  max_gradient_norm: 10
