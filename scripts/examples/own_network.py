"""A network of your own: a residual MLP.

hvd-rl train cartpole agent.network=scripts/examples/own_network.py:residual_mlp
"""

import keras


def residual_mlp(observation: keras.KerasTensor) -> keras.KerasTensor:
    """From the scaled observation to features. The agent adds its head, on any number of ranks."""
    features = keras.layers.Dense(64)(keras.layers.Flatten()(observation))
    for _ in range(2):
        inner = keras.layers.Dense(128, activation="relu")(keras.layers.LayerNormalization()(features))
        features = features + keras.layers.Dense(64)(inner)
    return keras.layers.LayerNormalization()(features)
