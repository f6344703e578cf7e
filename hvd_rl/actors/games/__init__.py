"""The drivers of a pool whose envs are games, with several agents each. `envs/games.py` says what a turn is.

`state.py` follows whose turn it is. `collector.py` plays for training, and `queues.py` lays each game's steps end to
end, so that the replay buffer, its samplers and its checkpoints take a game for one env. `evaluation.py` plays for a
score, and against an opponent.
"""
