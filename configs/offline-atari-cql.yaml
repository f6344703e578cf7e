# Offline CQL on a quantile head, on Atari logs; set dataset.path, and env.id to evaluate.
# Source: Kumar et al. (2020), who weight the penalty 1 for 10% of the DQN Replay dataset and 4 for 1%.
# Departures: those of offline-atari-rem.
extends: offline-atari-rem
agent:
  name: cql
  head: quantile
  cql_weight: 1
